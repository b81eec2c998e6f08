"""Every container, crossed with every entry point, on the real libraries."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_each_close, falling, reference
from backends import host

from anypca import PCA, IncrementalPCA, Projection, pca, stats, svd

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested:UserWarning")
# bfloat16 holds these values exactly, so all containers have the same answer.
X = torch.from_numpy(falling(60, 6)).bfloat16().float().numpy()
RIGHT, LENGTHS = reference(X), [7, 25, 1, 27]
rnn = torch.nn.utils.rnn


def need(name):
    return pytest.importorskip(name)


def tensor(kind=torch.float32):
    return torch.tensor(X).to(kind)


def sequences(kind=torch.float32):
    return list(tensor(kind).split(LENGTHS))


def columns():
    return {f"x{i}": column for i, column in enumerate(X.T)}


def vectors():
    return need("pyarrow").FixedSizeListArray.from_arrays(X.ravel(), 6)


def data_set(order=None):
    whole = need("datasets").Dataset.from_dict({"x": X if order is None else X[order]})
    return whole if order is None else whole.select(np.argsort(order))


def in_a_file(folder, library):
    path = Path(folder, "rows.safetensors")
    need("safetensors.torch").save_file(
        {"x": tensor(), "half": tensor(torch.bfloat16)}, path
    )
    opened = need("safetensors").safe_open(path, library)
    return opened.get_slice("half" if library == "pt" else "x")


def cells(folder=None, form=np.asarray):
    anndata = need("anndata")
    if folder is None:
        return anndata.AnnData(form(X))
    anndata.AnnData(form(X)).write_h5ad(folder / "cells.h5ad")
    return anndata.read_h5ad(folder / "cells.h5ad", backed="r")


@dataclass(frozen=True)
class Container:
    make: object
    library: type = torch.Tensor
    kind: str = "float32"
    is_ragged: bool = False  # its scores have its own form, and it is no single matrix


CONTAINERS = {
    "rows": Container(lambda _: list(tensor())),
    "bfloat16 rows": Container(
        lambda _: tuple(tensor(torch.bfloat16)), kind="bfloat16"
    ),
    "NumPy rows": Container(lambda _: list(X), np.ndarray),
    "sequences": Container(lambda _: sequences(), is_ragged=True),
    "bfloat16 sequences": Container(
        lambda _: tuple(sequences(torch.bfloat16)), kind="bfloat16", is_ragged=True
    ),
    "NumPy sequences": Container(
        lambda _: [x.numpy() for x in sequences()], np.ndarray, is_ragged=True
    ),
    "jagged": Container(
        lambda _: torch.nested.nested_tensor(sequences(), layout=torch.jagged),
        is_ragged=True,
    ),
    "strided": Container(
        lambda _: torch.nested.nested_tensor(sequences()), is_ragged=True
    ),
    "packed": Container(
        lambda _: rnn.pack_sequence(sequences(), False), is_ragged=True
    ),
    "record batch": Container(
        lambda _: need("pyarrow").record_batch(columns()), np.ndarray
    ),
    "batch of vectors": Container(
        lambda _: need("pyarrow").record_batch({"x": vectors()}), np.ndarray
    ),
    "chunked vectors": Container(
        lambda _: need("pyarrow").chunked_array([vectors()[:9], vectors()[9:]]),
        np.ndarray,
    ),
    "column": Container(lambda _: data_set()["x"], np.ndarray),
    "shuffled column": Container(
        lambda _: data_set(np.arange(60) * 7 % 60)["x"], np.ndarray
    ),
    "torch column": Container(lambda _: data_set().with_format("torch")["x"]),
    "NumPy slice": Container(lambda folder: in_a_file(folder, "np"), np.ndarray),
    "bfloat16 slice": Container(
        lambda folder: in_a_file(folder, "pt"), kind="bfloat16"
    ),
    "AnnData": Container(lambda _: cells(), np.ndarray),
    "sparse AnnData": Container(
        lambda _: cells(None, need("scipy.sparse").csr_matrix), np.ndarray
    ),
    "backed AnnData": Container(
        lambda folder: cells(folder, need("scipy.sparse").csr_matrix), np.ndarray
    ),
}


@pytest.fixture(params=CONTAINERS)
def container(request):
    return CONTAINERS[request.param]


@pytest.fixture(params=["joined", "in parts"])
def x(request, container, tmp_path, monkeypatch):
    if request.param == "in parts":
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("anypca._data.parts._JOINED_BYTES", 0)
        monkeypatch.setattr("anypca._inputs.items._WORTH_A_VIEW", 10)
        monkeypatch.setattr("anypca._inputs.columns._SHORT_CHUNK", 8)
        monkeypatch.setattr("anypca._interop.stores.PIECE_BYTES", 400)
        monkeypatch.setattr("anypca._moments.ladder.SMALL_WORK", -1)
    return container.make(tmp_path)


def as_rows(y, x, container):
    """Check that results have the form of the input, and return them as one array."""
    if not container.is_ragged:
        return y
    assert type(y) is type(x)
    if isinstance(y, rnn.PackedSequence):
        y = rnn.unpack_sequence(y)
    y = y.unbind() if hasattr(y, "unbind") else y
    assert [len(each) for each in y] == LENGTHS
    return np.concatenate(y) if container.library is np.ndarray else torch.cat(list(y))


def recorded(x):
    from anypca.torch import record

    if not isinstance(x, torch.Tensor | rnn.PackedSequence):
        pytest.skip("no layer returns this")
    with record(
        model := torch.nn.Sequential(torch.nn.Identity()), "0", IncrementalPCA(3)
    ) as fits:
        model(x)
    return fits["0"]


FITS = {
    "fit": lambda x: PCA(3).fit(x),
    "gram": lambda x: PCA(3, svd_solver="gram").fit(x),
    "krylov": lambda x: PCA(3, svd_solver="krylov").fit(x),
    "stream": lambda x: IncrementalPCA(3).fit(x),
    "partial_fit": lambda x: IncrementalPCA(3).partial_fit(x),
    "fit_batches": lambda x: IncrementalPCA(3).fit_batches([x]),
    "record": recorded,
}


@pytest.mark.parametrize("how", FITS)
def test_fits(x, container, how):
    if (
        how == "fit_batches"
        and isinstance(x, list | tuple)
        and torch.is_tensor(x[0])
        and x[0].ndim == 1
    ):
        with pytest.raises(ValueError, match="rows or columns"):
            FITS[how](x)
        return
    fitted = FITS[how](x)
    assert fitted.n_samples_ == 60
    assert isinstance(fitted.components_, container.library)
    assert str(fitted.components_.dtype).endswith("float32")
    assert_each_close(fitted.explained_variance_, RIGHT.variances[:3], 1e-4)


FITTED = PCA(3).fit(X)
REST = RIGHT.z - RIGHT.scores(3) @ RIGHT.components[:3]
MAPS = {
    "fit_transform": (lambda x: PCA(3).fit_transform(x), RIGHT.scores(3)),
    "transform": (FITTED.transform, RIGHT.scores(3)),
    "residual": (FITTED.residual, REST),
    "Projection": (FITTED.to_projection().transform, RIGHT.scores(3)),
    "score_samples": (FITTED.score_samples, RIGHT.log_density(3)),
    "stats": (lambda x: stats.q_residuals(FITTED, x), (REST**2).sum(axis=1)),
}


@pytest.mark.parametrize("how", MAPS)
def test_maps(x, container, how):
    function, right = MAPS[how]
    y = as_rows(function(x), x, container)
    kind = container.kind if right.ndim > 1 else "float32"
    assert isinstance(y, container.library)
    assert str(y.dtype).rpartition(".")[2] == kind
    assert_close_to_scale(y, right, 2**-8 if kind == "bfloat16" else 1e-4)


def test_what_takes_all_rows_together(x, container):
    assert FITTED.score(x) == pytest.approx(RIGHT.log_density(3).mean(), 1e-5)
    if not isinstance(x, rnn.PackedSequence):  # whose rows are in the order of time
        found = stats.supplementary(FITTED, x, X[:, :1])
        right = np.corrcoef(X[:, 0], RIGHT.scores(3).T)[:1, 1:]
        assert_close_to_scale(
            found, right, 1e-2 if container.kind == "bfloat16" else 1e-4
        )


FUNCTIONS = {
    "pca": (lambda x: pca(x, 3).explained_variance, RIGHT.variances),
    "svd": (lambda x: svd(x, 3).S, np.linalg.svd(host(X))[1]),
    "from_data": (
        lambda x: Projection.from_data(x, 3).explained_variance,
        RIGHT.variances,
    ),
}


@pytest.mark.parametrize("how", FUNCTIONS)
def test_functions(x, container, how):
    function, right = FUNCTIONS[how]
    if container.is_ragged:
        with pytest.raises(ValueError, match="one PCA of all their rows.*pad them"):
            function(x)
    else:
        found = function(x)
        assert isinstance(found, container.library)
        assert_each_close(found, right[:3], 1e-4)


def test_no_library_is_imported():
    from processes import in_a_process

    in_a_process(fit_lists_without_other_libraries)


def fit_lists_without_other_libraries():
    PCA(2).fit_transform(sequences())
    IncrementalPCA(2).fit_batches([sequences(), sequences()])
    assert not sys.modules.keys() & {
        "pyarrow",
        "datasets",
        "anndata",
        "pandas",
        "sparse",
    }
