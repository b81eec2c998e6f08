"""`all_reduce` over real process groups on loopback."""

import copy
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_same_fit, falling
from processes import on_two_ranks

import anypca
from anypca import PCA, IncrementalPCA
from anypca._labels import Labels

torch = pytest.importorskip("torch")
dist = torch.distributed
X = falling(400, 6) + 100


def assert_fits_rows(stream, rows):
    anypca.torch.all_reduce(stream)
    assert_same_fit(stream, PCA(2).fit(rows), 1e-5)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, stream.components_.tolist())
    assert all(theirs == everyone[0] for theirs in everyone)


def reduce_stacks(x, rank, world):
    rows, options = x.reshape(-1, 4, 6), {"stack_axis": 1}
    right = PCA(2, **options).fit(rows)
    mine, gates = rows[rank::world], torch.ones(100 // world, 4, device=x.device)
    together = IncrementalPCA(2, **options).partial_fit(mine)
    apart = IncrementalPCA(2, **options)
    if rank:  # this rank's fits have each had a batch of their own
        for fit in range(4):
            apart.partial_fit(mine, sample_weight=gates * (gates.cumsum(1) == fit + 1))
    else:
        apart.partial_fit(mine)
    alone = (
        IncrementalPCA(2) if rank else IncrementalPCA(2, **options).partial_fit(rows)
    )
    for stream in (together, together, apart, alone):
        anypca.torch.all_reduce(stream)
        assert_close_to_scale(stream.transform(rows), right.transform(rows), 1e-4)
        assert stream.n_samples_.tolist() == [100] * 4
    if world > 1:
        with pytest.raises(ValueError, match="shape of the stack"):
            anypca.torch.all_reduce(
                IncrementalPCA(**options).partial_fit(rows[:, rank:])
            )


def run_rank(rank, world, store, device):
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl", f"file://{store}",
        timedelta(seconds=120), world, rank,
    )  # fmt: skip
    x, last = torch.from_numpy(X).to(device), rank == world - 1

    uneven = IncrementalPCA(2).partial_fit(x[:1] if rank == 0 else x[:0])
    assert_fits_rows(uneven.partial_fit(x[1:300] if last else x[:0]), X[:300])
    assert_fits_rows(uneven, X[:300])
    assert_fits_rows(uneven.partial_fit(x[300 + rank :: world]), X)

    for rows in (x, X):
        empty = IncrementalPCA(2)
        assert_fits_rows(empty.partial_fit(rows) if last else empty, X)
        assert isinstance(empty.components_, type(rows))
    assert_fits_rows(uneven if last else IncrementalPCA(2), X)
    assert not hasattr(anypca.torch.all_reduce(IncrementalPCA()), "components_")

    assert_fits_rows(IncrementalPCA(2, sketch_size=6).partial_fit(x[rank::world]), X)
    assert_fits_rows(copy.deepcopy(uneven), X)
    assert_fits_rows(copy.deepcopy(IncrementalPCA(2).fit(x[rank::world])), X)

    outliers = falling(6_000, 512) * np.float32([300] + [1] * 511)
    deflated = IncrementalPCA(2).partial_fit(
        torch.from_numpy(outliers[rank::world]).to(device)
    )
    assert_fits_rows(deflated, outliers)
    assert (deflated._state.shared.errors is None) == (device != "cpu")

    if world > 1:
        dist.broadcast_object_list(checkpoint := [IncrementalPCA(2).fit(x)])
        resumed = checkpoint[0].partial_fit(x[rank:9])
        with pytest.raises(ValueError, match="rows in common"):
            anypca.torch.all_reduce(resumed)
        with pytest.raises(ValueError, match="number of features"):
            anypca.torch.all_reduce(IncrementalPCA().partial_fit(x[:, rank:]))
        named = IncrementalPCA().partial_fit(x)
        named._state = replace(named._state, names=Labels.of(np.roll(range(6), rank)))
        with pytest.raises(ValueError, match="same order"):
            anypca.torch.all_reduce(named)
        alone = [dist.new_group([member]) for member in range(world)][rank]
        apart = anypca.torch.all_reduce(IncrementalPCA(2).fit(x[rank:]), alone)
        assert_same_fit(apart, PCA(2).fit(X[rank:]), 1e-5)
        assert_fits_rows(apart, np.r_[X, X[1:]])  # groups first, and then all
        earlier = copy.deepcopy(apart)
        assert_fits_rows(apart.partial_fit(x[rank::world]), np.r_[X, X[1:], X])
        with pytest.raises(ValueError, match="rows in common"):
            anypca.torch.all_reduce(earlier if rank else apart)
        with pytest.raises(ValueError, match="rows in common"):
            IncrementalPCA(2).merge(earlier).merge(apart)
        ranks = [copy.deepcopy(earlier).partial_fit(part) for part in (x[:9], x[9:])]
        both = IncrementalPCA(2).merge(ranks[0]).merge(ranks[1])
        assert_same_fit(both, apart, 1e-5)

        fading = anypca.torch.all_reduce(IncrementalPCA(2, half_life=50).fit(x))
        with pytest.raises(ValueError, match="fade by different amounts"):
            anypca.torch.all_reduce(fading.partial_fit(x[rank:9]))

        images = x.reshape(-1, 2, 3)
        swapped = IncrementalPCA(2, feature_axis=(2, 1)).fit(images)
        found = anypca.torch.all_reduce(swapped if rank else IncrementalPCA(2))
        assert_close_to_scale(found.transform(images), swapped.transform(images), 1e-5)
    reduce_stacks(x, rank, world)
    z = X.view(np.complex64)  # which only the first rank has seen
    stream = IncrementalPCA(2) if rank else IncrementalPCA(2).partial_fit(z)
    assert_same_fit(anypca.torch.all_reduce(stream), PCA(2).fit(z), 1e-4)
    if device == "cpu":
        dist.barrier()  # an old torch can hang if gloo is still releasing a tensor
    dist.destroy_process_group()


def one_of_two(rank, store):
    run_rank(int(rank), 2, store, "cpu")


def test_two_gloo_processes(tmp_path):
    on_two_ranks(one_of_two, tmp_path)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_one_rank(backend, tmp_path):
    """On a GPU this is NCCL, which allows one rank per card."""
    run_rank(0, 1, tmp_path / "store", backend(np.ones(1)).device.type)


def test_a_batch_fit_is_refused():
    with pytest.raises(TypeError, match="not a PCA"):
        anypca.torch.all_reduce(PCA())
