"""A Dask array on the default threaded scheduler, beside dask-ml."""

import dask.array as da
import data
from dask_ml.decomposition import PCA as DaskPCA
from harness import race

from anypca import PCA


def main() -> None:
    x, k = data.falling(1_000_000, 256), 16
    chunked = da.from_array(x, chunks=(50_000, -1)).persist()
    contenders = {
        "anypca": lambda: PCA(k).fit(chunked).explained_variance_,
        "dask-ml, full": lambda: (
            DaskPCA(k, svd_solver="full").fit(chunked).explained_variance_
        ),
    }
    race(f"Dask {data.label(x, k)}", contenders, data.worst_error(data.variances(x, k)))
