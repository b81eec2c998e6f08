"""Arrays in files, which are read in pieces."""

import tracemalloc

import numpy as np
import pytest
from allocations import allocated
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    reference,
)
from sliced import Sliced

from anypca import PCA, IncrementalPCA, stats
from anypca._interop import stores

X, WIDE = falling(300, 12), falling(600, 2500)
# netCDF4's wheel warns of NumPy's struct sizes as it is imported.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stores, "PIECE_BYTES", 2**11)


@pytest.fixture(params=["h5py", "zarr", "netCDF4", "xarray", "xarray on dask"])
def stored(request, tmp_path):
    """Give a function that writes an array in chunks of rows, and opens it."""
    name, path, files = request.param.split()[0], tmp_path / "x", []
    library = pytest.importorskip(name)

    def write(x, rows=50):
        chunks, dims = (min(rows, len(x)), *x.shape[1:]), tuple("abcd"[: x.ndim])
        if name == "zarr":
            return library.create_array(path, data=x, chunks=chunks)
        if name == "h5py":
            files.append(library.File(path, "w"))
            return files[0].create_dataset("x", data=x, chunks=chunks)
        with pytest.importorskip("netCDF4").Dataset(path, "w") as file:
            for dim, size in zip(dims, x.shape, strict=True):
                file.createDimension(dim, size)
            file.createVariable("x", x.dtype, dims, chunksizes=chunks)[:] = x
        if name == "netCDF4":
            files.append(library.Dataset(path))
        else:
            lazy = {} if "dask" in request.param else None
            files.append(library.open_dataset(path, engine="netcdf4", chunks=lazy))
        return files[0]["x"]

    yield write
    for file in files:
        file.close()


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_fit_and_transform(stored, estimator):
    x, w = stored(X), np.arange(300) // 100
    fitted, right = estimator(3).fit(x, sample_weight=w), reference(X, w)
    scores = fitted.transform(x)
    assert (type(scores), scores.dtype) == (np.ndarray, f4)
    assert_close_to_scale(scores, right.scores(3), 1e-4)
    assert_close_to_scale(fitted.score_samples(x), right.log_density(3), 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_feature_axis(stored, axis):
    maps = np.moveaxis(X.reshape(60, 5, 12), -1, axis)
    fitted = PCA(2, feature_axis=axis).fit(x := stored(maps))
    right = reference(X).scores(2).reshape(60, 5, 2)
    assert_close_to_scale(fitted.transform(x), np.moveaxis(right, -1, axis), 1e-4)
    assert stats.q_residuals(fitted, x).shape == (60, 5)


def test_nothing_is_read_whole(stored):
    x = stored(rows := np.tile(X, (80, 5)), 2000)
    PCA(2).fit(x)  # imports are not counted
    tracemalloc.start()
    PCA(2).fit(x).transform(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes * 0.7


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_backed_anndata(tmp_path, monkeypatch, form):
    anndata = pytest.importorskip("anndata")
    from scipy import sparse

    rows = WIDE * (normal_rows(600, 2500) > 1)
    anndata.AnnData(sparse.csr_matrix(rows).asformat(form)).write_h5ad(
        tmp_path / "x.h5ad"
    )
    cells = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r")
    monkeypatch.setattr(stores, "PIECE_BYTES", 2**15)
    fitted, right = PCA(3).fit(cells.X), reference(rows)
    assert fitted.solver_ == "krylov"
    assert_each_close(fitted.explained_variance_, right.variances[:3], 1e-5)
    assert_close_to_scale(
        fitted.transform(cells.X), right.z @ fitted.components_.T, 1e-4
    )
    cells.file.close()


def test_narrow_data_takes_one_pass_along_its_chunks():
    PCA(3).fit(x := Sliced(X, 70))
    assert [span.start for span in x.reads if span.stop] == [0, 70, 140, 210, 280]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kind", [f4, float])
def test_wide_data_takes_six_passes(terminal, kind, standardize):
    rows = np.sort((WIDE + 3).astype(kind), axis=0) / 9 + WIDE
    x, right = Sliced(rows, 100), reference(rows, standardize=standardize)
    fitted = PCA(8, standardize=standardize, verbose=True).fit(x)
    assert fitted.solver_ == "krylov"
    assert x.passes <= 6
    assert_each_close(
        fitted.explained_variance_, right.variances[:8], 1e-5 if kind is f4 else 1e-8
    )
    assert_close_to_scale(fitted.components_, right.components[:8], 1e-4)
    assert_each_close(fitted.noise_variance_, right.variances[8:].sum() / 2492, 1e-4)
    assert "pass 2" in terminal.readouterr().err


def test_a_flat_spectrum_takes_more_passes_but_is_right():
    x = Sliced(normal_rows(600, 2500).astype(f4), 200)
    assert_each_close(
        PCA(3).fit(x).explained_variance_, reference(x.x).variances[:3], 1e-5
    )
    assert x.passes > 6


def test_a_source_that_changes_is_an_error():
    class Written(Sliced):
        def __getitem__(self, span):
            self.x[599, 7] += len(self.reads) == 9
            return super().__getitem__(span)

    with pytest.raises(ValueError, match="changed between passes 1 and 2"):
        PCA(3).fit(Written(WIDE.copy(), 100))


def test_refusals():
    bad = X.copy()
    bad[215, 4] = np.nan
    for method in (PCA(2).fit, PCA(2).fit(X).transform, IncrementalPCA(2).fit):
        with pytest.raises(ValueError, match="rows from 200,.*NaN.*row 15, column 4"):
            method(Sliced(bad, 100))
    assert_same_fit(
        PCA(2).fit(Sliced(bad, 100), sample_weight=np.arange(300) < 150),
        PCA(2).fit(X[:150]),
        1e-5,
    )
    with pytest.raises(ValueError, match="all zero"):
        PCA(2).fit(Sliced(X, 100), sample_weight=np.zeros(300))
    with pytest.raises(ValueError, match="empty"):
        PCA(2).fit(Sliced(X[:0], 100))


@pytest.mark.parametrize("lead", [1, 2])
def test_a_short_first_axis_is_not_read_whole(tmp_path, monkeypatch, lead):
    monkeypatch.setattr(stores, "PIECE_BYTES", 2**17)
    x = falling(80_000, 12).reshape(lead, -1, 12)
    weights = np.random.default_rng(0).random(x.shape[:2]) < 0.5
    with pytest.importorskip("h5py").File(tmp_path / "x", "w") as file:
        stored, fitted = file.create_dataset("x", data=x), PCA(3, feature_axis=-1)
        peak = allocated(lambda: fitted.fit(stored, sample_weight=weights))
        assert peak < x.nbytes / 2
        right = PCA(3, feature_axis=-1).fit(x, sample_weight=weights)
        assert_same_fit(fitted, right, 1e-5)
        assert_close_to_scale(fitted.transform(stored), right.transform(x), 1e-5)
        assert_close_to_scale(
            fitted.score_samples(stored), right.score_samples(x), 1e-5
        )
        # Fading needs the rows in their order, whatever that costs.
        faded = [IncrementalPCA(3, feature_axis=-1, half_life=9000) for _ in "ab"]
        assert_close_to_scale(faded[0].fit(stored).mean_, faded[1].fit(x).mean_, 1e-6)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", ["tab", "tba"])
def test_a_lazily_transposed_file_is_read_like_any_other(
    tmp_path, monkeypatch, packed, order
):
    xarray, path = pytest.importorskip("xarray"), tmp_path / "x.nc"
    pytest.importorskip("netCDF4")
    monkeypatch.setattr(stores, "PIECE_BYTES", 2**18)
    x = falling(40_000, 24).T.reshape(4, 6, -1)
    encoding = (
        {"dtype": "i2", "scale_factor": 1e-3, "_FillValue": -(2**15)} if packed else {}
    )
    xarray.DataArray(x, dims=[*"abt"], name="x").to_netcdf(
        path, encoding={"x": encoding}
    )
    with xarray.open_dataarray(path) as stored:
        lazy = stored.isel(b=[0, 2, 3, 4, 5], t=slice(7, None)).transpose(*order)
        fitted = PCA(3)
        peak = allocated(lambda: fitted.fit(lazy))
        assert peak < x.nbytes / 2
        scores, rows = fitted.transform(lazy), lazy.values.reshape(len(lazy), -1)
    assert_same_fit(fitted, right := PCA(3).fit(rows), 1e-5)
    assert_close_to_scale(scores, right.transform(rows), 1e-5)


def test_weights_of_a_file_whose_features_come_first(stored):
    w = np.arange(300.0) % 4
    fitted = PCA(3, feature_axis=0).fit(stored(X.T.copy(), 12), sample_weight=w)
    assert_each_close(fitted.explained_variance_, reference(X, w).variances[:3], 1e-5)
