"""`all_reduce` over real process groups on loopback."""

import os
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
from answers import falling, same_fit

import anypca
from anypca import PCA, IncrementalPCA

torch = pytest.importorskip("torch")
dist = torch.distributed
X = falling(400, 6) + 100


def check(stream, rows):
    anypca.torch.all_reduce(stream)
    same_fit(stream, PCA(2).fit(rows), 1e-5)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, stream.components_.tolist())
    assert all(theirs == everyone[0] for theirs in everyone)


def run_rank(rank, world, store, device):
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl", f"file://{store}",
        timedelta(seconds=120), world, rank,
    )  # fmt: skip
    x, last = torch.from_numpy(X).to(device), rank == world - 1

    uneven = IncrementalPCA(2).partial_fit(x[:1] if rank == 0 else x[:0])
    check(uneven.partial_fit(x[1:300] if last else x[:0]), X[:300])
    check(uneven, X[:300])
    check(uneven.partial_fit(x[300 + rank :: world]), X)

    for rows in (x, X):
        empty = IncrementalPCA(2)
        check(empty.partial_fit(rows) if last else empty, X)
        assert isinstance(empty.components_, type(rows))
    check(uneven if last else IncrementalPCA(2), X)
    assert not hasattr(anypca.torch.all_reduce(IncrementalPCA()), "components_")

    if world > 1:
        with pytest.raises(ValueError, match="number of features"):
            anypca.torch.all_reduce(IncrementalPCA().partial_fit(x[:, rank:]))
        alone = [dist.new_group([member]) for member in range(world)][rank]
        apart = anypca.torch.all_reduce(IncrementalPCA(2).fit(x[rank:]), alone)
        same_fit(apart, PCA(2).fit(X[rank:]), 1e-5)
        with pytest.raises(ValueError, match="different earlier"):
            anypca.torch.all_reduce(apart)
    dist.destroy_process_group()


def test_two_gloo_processes(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, r], env=os.environ | loopback) for r in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_one_rank(backend, tmp_path):
    """On a GPU this is NCCL, which allows one rank per card."""
    run_rank(0, 1, tmp_path / "store", backend(np.ones(1)).device.type)


def test_a_batch_fit_is_refused():
    with pytest.raises(TypeError, match="not a PCA"):
        anypca.torch.all_reduce(PCA())


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), 2, sys.argv[1], "cpu")
