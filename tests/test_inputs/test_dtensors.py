"""DTensors, over real process groups on loopback."""

from datetime import timedelta

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_same_fit, falling
from processes import on_two_ranks
from torch_releases import needs_torch

import anypca
from anypca import PCA, IncrementalPCA, pca, stats

torch = pytest.importorskip("torch")
X = falling(105, 6) + 100


def run_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    dist = torch.distributed
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), 2, int(rank)
    )
    mesh, right = init_device_mesh("cpu", (2,)), PCA(2).fit(X)

    def spread(x, placement):
        return distribute_tensor(torch.tensor(x), mesh, [placement])

    x, model = spread(X, Shard(0)), torch.nn.Sequential(torch.nn.Identity())
    with anypca.torch.record(model, "0", IncrementalPCA(2)) as fits:
        model(x)
    batches = [spread(part, Shard(0)) for part in (X[:1], X[1:50], X[50:])]
    stream = anypca.torch.all_reduce(IncrementalPCA(2).fit_batches(batches))
    for fitted in (PCA(2).fit(x), IncrementalPCA(2).fit(x), stream, fits["0"]):
        assert_same_fit(fitted, right, 1e-4)
    for scores in (PCA(2).fit_transform(x), right.to_projection().transform(x)):
        assert scores.placements == x.placements
        assert_close_to_scale(scores.full_tensor(), right.transform(X), 1e-4)
    assert right.score(x) == pytest.approx(right.score(X), 1e-5)

    w = np.arange(105.0) % 3
    weighted = PCA(2).fit(x, sample_weight=spread(w, Replicate()))
    assert_same_fit(weighted, PCA(2).fit(X, sample_weight=w), 1e-4)

    maps = X.reshape(5, 21, 6).transpose(0, 2, 1)
    fitted = PCA(2, feature_axis=1).fit(spread(maps, Shard(2)))
    assert_same_fit(fitted, right, 1e-4)
    t2 = stats.hotelling_t2(fitted, spread(maps, Shard(2))).full_tensor()
    assert_close_to_scale(t2, stats.hotelling_t2(fitted, maps), 1e-5)

    grid = init_device_mesh("cpu", (1, 2))
    tokens = distribute_tensor(
        torch.tensor(X).reshape(5, 21, 6), grid, [Shard(0), Shard(1)]
    )
    assert_same_fit(PCA(2, feature_axis=-1).fit(tokens), right, 1e-4)

    bad = np.r_[X[:-1], np.full((1, 6), np.nan, X.dtype)]
    for call, cause in (
        (lambda: PCA(2).fit(spread(X, Shard(1))), r"Shard\(dim=1\)"),
        (lambda: right.transform(spread(X, Replicate())), "Replicate"),
        (lambda: pca(x, 2), "full_tensor"),
        (lambda: PCA(2, missing="em").fit(x), "full_tensor"),
        (lambda: PCA(2).fit(spread(bad, Shard(0))), "rank 1.*NaN"),
        (lambda: stream.partial_fit(spread(bad, Shard(0))), "rank 1.*NaN"),
    ):
        with pytest.raises((ValueError, TypeError), match=cause):
            call()
    assert_same_fit(stream, right, 1e-4)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    needs_torch("2.9")
    on_two_ranks(run_rank, tmp_path)
