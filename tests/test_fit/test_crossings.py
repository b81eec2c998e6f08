"""Seeded crossings of weights, gaps, fading, sketches, counts and ways to hold data.

`pytest --scale 100` runs a hundred times as many cases.
"""

import copy
import io
import pickle

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    normal_rows,
    planted,
    reference,
)
from backends import host
from cases import draw_case, pick, run_cases
from sliced import Sliced
from sparse_input import sparse_maker

from anypca import PCA, IncrementalPCA, Projection, load

pytestmark = pytest.mark.every_backend

N, D = 40, 6
RULES = "rank", "parallel", "gavish-donoho"


@pytest.fixture
def holders(backend, monkeypatch):
    """Return the ways in which this backend can hold a matrix."""
    monkeypatch.setattr("anypca._interop.stores.PIECE_BYTES", 1)
    ways = {"array": backend}
    if backend.name == "numpy":
        ways["file"] = lambda x: Sliced(x, 13)
    if backend.library in ("numpy", "torch", "cupy") and "mps" not in backend.name:
        ways["sparse"] = lambda x: sparse_maker(backend)(x)
    return ways


def later_options(rng):
    return {
        "whiten": pick(rng, (False, True, "zca")),
        "whiten_power": pick(rng, (0.5, rng.random())),
        "feature_weight": pick(rng, (None, rng.lognormal(0, 1, D), np.arange(D) % 4)),
    }


def roots_of(options):
    weights = options.get("feature_weight")
    return np.ones(D) if weights is None else np.sqrt(weights)


def whitened(scores, variances, v, options):
    if options["whiten"]:
        scores = scores / (variances + options["whiten_eps"]) ** options["whiten_power"]
    return scores @ v if options["whiten"] == "zca" else scores


def passed_on(rng, fitted):
    """Return a fit after one of the journeys that must not change it."""
    way = pick(rng, ("file", "pickle", "copy"))
    if way == "file":
        fitted.save(file := io.BytesIO())
        return load(io.BytesIO(file.getvalue()))
    return (
        copy.deepcopy(fitted) if way == "copy" else pickle.loads(pickle.dumps(fitted))
    )


@pytest.mark.parametrize("route", ["batch", "mask", "matrix", "stream", "sketch"])
def test_estimators(backend, cases, holders, route):
    def run(rng, notes):
        case = draw_case(rng, backend, shapes=[(N, D)], depth=0.2)
        case.x += (case.x.std(axis=0) * normal_rows(N, D, rng.integers(99))).astype(
            case.x.dtype
        )
        x, w = case.x, np.ones(N) if case.weights is None else case.weights
        options, holder = case.options | later_options(rng), pick(rng, list(holders))
        asked = 2 if route == "sketch" else pick(rng, (2, 2, *RULES))
        half_life, hold, roots = (
            pick(rng, (None, 60)),
            holders[holder],
            roots_of(options),
        )
        notes.extend([case, options, holder, asked, half_life])

        if route in ("stream", "sketch"):
            size = D if route == "sketch" else "auto"
            fitted = IncrementalPCA(
                asked, half_life=half_life, sketch_size=size, **options
            )
            for rows in np.split(np.arange(N), 2):
                fitted = fitted.partial_fit(hold(x[rows]), sample_weight=w[rows])
                fitted = passed_on(rng, fitted)
            w = w * 0.5 ** (((w > 0).sum() - (w > 0).cumsum()) / (half_life or np.inf))
        elif route == "mask":
            x, roots[5] = np.where(np.arange(D) == 5, np.nan, x), 0
            fitted = PCA(asked, missing="em", **options).fit(hold(x), sample_weight=w)
        elif route == "matrix":
            plain = reference(x, w)
            matrix = (plain.z.T * w) @ plain.z / (w.sum() - options["ddof"])
            fitted = PCA(asked, **options)
            fitted.fit_covariance(backend(matrix), w.sum(), plain.mean)
        else:
            fitted = PCA(asked, **options).fit(hold(x), sample_weight=w)

        scaled, k = reference(case.x, w, **case.options), fitted.n_components_
        z, tol = scaled.z * roots, PROMISE[x.dtype.type]
        right = reference(z, w, center=False, ddof=options["ddof"])
        if asked in (2, "rank"):
            assert k == (2 if asked == 2 else np.count_nonzero(roots))
        elif route != "matrix" or case.weights is None:  # which counts no rows
            plain = PCA(asked, center=options["center"], ddof=options["ddof"])
            assert k == plain.fit(z[:, roots > 0], sample_weight=w).n_components_
        options["whiten_eps"] = pick(rng, (0.0, right.variances[1]))
        fitted.set_params(whiten_eps=options["whiten_eps"])
        target = rng.standard_normal((k, D))
        fitted = passed_on(rng, fitted.align(target))
        v, variances = host(fitted.components_), right.variances[:k]
        assert ((v * target).sum(axis=1) > 0).all()
        assert_each_close(fitted.explained_variance_, variances, tol)
        turned = v @ right.components.T * np.sqrt(right.variances)
        assert_close_to_scale(turned @ turned.T, np.diag(variances), tol)

        scores, rows = whitened(z @ v.T, variances, v, options), hold(x)
        assert_close_to_scale(fitted.transform(rows), scores, 10 * tol)
        units = scaled.scale * np.divide(1, roots, where=roots > 0, out=np.zeros(D))
        restored = z @ v.T @ v * units + scaled.mean
        seen = ~np.isnan(x[0])
        back = host(fitted.inverse_transform(fitted.transform(rows)))
        assert_close_to_scale(back[:, seen], restored[:, seen], 10 * tol)
        assert_close_to_scale(
            (host(fitted.residual(rows)) + restored)[:, seen], x[:, seen], 10 * tol
        )
        if route != "mask":
            assert_close_to_scale(
                (frozen := fitted.to_projection()).transform(rows), scores, 10 * tol
            )
            matrix, bias = map(host, frozen.affine())
            assert_close_to_scale(x @ matrix + bias, scores, 10 * tol)

    run_cases(cases, run)


def test_a_weighted_stack(backend, cases):
    def run(rng, notes):
        case = draw_case(rng, backend, shapes=[(N, D)], depth=0.2)
        case.x += (case.x.std(axis=0) * normal_rows(N, D, rng.integers(99))).astype(
            case.x.dtype
        )
        w, right = (
            np.ones(N) if case.weights is None else case.weights,
            case.reference(),
        )
        options = case.options | later_options(rng)
        options["whiten_eps"] = pick(rng, (0.0, right.variances[1]))
        del options["feature_weight"]
        notes.extend([case, options])
        stack = backend(np.stack([normal_rows(N, D).astype(case.x.dtype), case.x]))
        weights = np.stack([np.ones(N), w])
        frozen = Projection.from_data(stack, 2, sample_weight=weights, **options)
        v, tol = host(frozen.components)[1], PROMISE[case.x.dtype.type]
        assert_each_close(host(frozen.explained_variance)[1], right.variances[:2], tol)
        turned = v @ right.components.T * np.sqrt(right.variances)
        assert_close_to_scale(turned @ turned.T, np.diag(right.variances[:2]), tol)
        scores = whitened(right.z @ v.T, right.variances[:2], v, options)
        assert_close_to_scale(host(frozen.transform(stack))[1], scores, 10 * tol)
        rest = host(frozen.residual(stack))[1] / right.scale
        assert_close_to_scale(rest + right.z @ v.T @ v, right.z, 10 * tol)

    run_cases(cases, run)


def test_gaps(backend, cases, holders):
    def run(rng, notes):
        dtype = pick(rng, (f4, float)) if backend.has_float64 else f4
        n, seed, tol = 2 * N, rng.integers(2**31), 2e-3
        options = later_options(rng) | {"whiten_eps": 0.0, "ddof": pick(rng, (0, 1))}
        options |= {"center": rng.random() < 0.75, "standardize": rng.random() < 0.3}
        x = (
            planted(n, D, [3, 2], seed)
            + 0.5 * normal_rows(n, D, seed + 2)
            + normal_rows(1, D, seed + 3)
        )
        x = (x + options["center"] * pick(rng, (0, 100))) * 10 ** rng.uniform(-6, 6)
        x = np.where(rng.random(x.shape) < 0.1, np.nan, x).astype(dtype)
        x[:, 5] = pick(rng, (x[:, 5], np.nan))
        w = pick(rng, (np.ones(n), rng.integers(0, 4, n), rng.lognormal(0, 0.5, n)))
        holder = pick(rng, list(holders))
        notes.extend([dtype, options, holder])
        rows = holders[holder](x)
        fitted = PCA(1, missing="em", **options).fit(rows, sample_weight=w)
        fitted = passed_on(rng, fitted)
        assert fitted.solver_ == "em"

        live = (roots_of(options) > 0) & ~np.isnan(x).all(axis=0)
        scale = host(fitted.scale_) if options["standardize"] else 1.0
        mean, units = host(fitted.mean_)[live], (roots_of(options) / scale)[live]
        z, v = (
            (host(fitted.impute(rows))[:, live] - mean) * units,
            host(fitted.components_),
        )
        # No option but the choice of columns changes the fills, and nor does the holder.
        plain = PCA(1, missing="em").fit(x[:, live].astype(float), sample_weight=w)
        assert_close_to_scale(z, (plain.impute(x[:, live]) - mean) * units, tol)

        # The fills' uncertainty only adds variance, and no more than the gaps' share.
        filled = reference(z, w, center=options["center"], ddof=options["ddof"])
        variances = host(fitted.explained_variance_)
        assert 1 - tol < variances[0] / filled.variances[0] < 1.15
        assert abs(v[0, live] @ filled.components[0]) > 0.97
        scores = whitened(z @ v[:, live].T, variances, v, options)
        assert_close_to_scale(fitted.transform(rows), scores, tol)

    run_cases(cases, run)
