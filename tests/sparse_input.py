"""Each backend's own sparse matrix."""

import warnings

import pytest


def sparse_maker(backend):
    if backend.name.endswith("mps"):
        pytest.skip("MPS has no compressed sparse tensors")
    if backend.library == "torch":

        def make(x):
            with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta
                return backend(x).to_sparse_csr()

        return make
    pytest.importorskip("scipy")
    module = "cupyx.scipy.sparse" if backend.library == "cupy" else "scipy.sparse"
    csr = pytest.importorskip(module).csr_matrix
    return lambda x: csr(backend(x))
