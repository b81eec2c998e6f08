"""JAX arrays that are spread over several devices."""

import itertools
import os

import numpy as np
import pytest
from answers import (
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    falling,
    reference,
)
from processes import in_a_process

from anypca import PCA, IncrementalPCA, pca


def fit_on_four_devices():
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    rows, w = falling(200, 6) + 50, np.arange(200) % 3
    right = reference(rows)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = NamedSharding(
            jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows")
        )
        x, tokens, weights = jax.device_put((rows, rows.reshape(4, 50, 6), w), sharding)
        fits = [PCA(3, svd_solver=solver) for solver in SOLVERS]
        for fitted in (*fits, IncrementalPCA(3)):
            assert_each_close(
                fitted.fit(x).explained_variance_, right.variances[:3], 1e-5
            )
        for scores in (
            fitted.transform(x),
            PCA(3).fit(rows).transform(x),
            pca(x, 3).scores,
        ):
            assert_close_to_scale(scores, right.scores(3), 1e-4)
            assert scores.sharding.is_equivalent_to(sharding, 2)
        assert_close_to_scale(
            fitted.inverse_transform(scores) @ fitted.components_.T,
            rows @ right.components[:3].T,
            1e-5,
        )
        assert_close_to_scale(fitted.score_samples(x), right.log_density(3), 1e-4)
        assert fitted.score_samples(x).sharding.is_equivalent_to(sharding, 1)
        assert_each_close(
            PCA(3).fit(x, sample_weight=weights).explained_variance_,
            reference(rows, w).variances[:3],
            1e-5,
        )
        scores = PCA(3, feature_axis=-1).fit_transform(tokens)
        assert_close_to_scale(scores, right.scores(3).reshape(4, 50, 3), 1e-4)
        assert scores.sharding.is_equivalent_to(sharding, 3)
        assert_close_to_scale(
            np.asarray(pca(tokens, 2).scores)[3], reference(rows[150:]).scores(2), 1e-4
        )
        for estimator, axis in itertools.product((PCA, IncrementalPCA), (0, 1)):
            scores = estimator(2, stack_axis=axis).fit_transform(tokens)
            own = rows.reshape(4, 50, 6).take(3, axis)
            assert_close_to_scale(
                np.asarray(scores).take(3, axis), reference(own).scores(2), 1e-3
            )
        with pytest.raises(ValueError, match="NaN.*row 0"):
            fitted.transform(x * np.nan)
    holed = np.where(np.arange(200)[:, None] % 40 == np.arange(6), np.nan, rows)
    ours, whole = (
        PCA(2, missing="em").fit(each).explained_variance_
        for each in (jax.device_put(holed, sharding), holed)
    )
    assert_each_close(ours, whole, 1e-4)


def test_rows_sharded_over_four_devices():
    pytest.importorskip("jax")
    flags = (
        os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    )
    in_a_process(fit_on_four_devices, XLA_FLAGS=flags, JAX_PLATFORMS="cpu")
