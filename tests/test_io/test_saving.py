"""Files and pickles. tests/saved holds what format 1 wrote; it is never regenerated."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    reference,
)
from safetensors import safe_open
from safetensors.numpy import save_file
from stored import through_a_file

from anypca import PCA, IncrementalPCA, Projection, load
from anypca._io import files

X = falling(80, 5) + 3
SAVED = Path(__file__).parents[1] / "saved"
ROWS = np.loadtxt(SAVED / "rows.csv", delimiter=",")
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.safetensors"


@estimators
def test_any_backend_loads_on_numpy(backend, dtype, estimator, path):
    x = X.astype(dtype)
    fitted = estimator(np.int64(3), whiten="zca", standardize=np.True_).fit(backend(x))
    fitted.save(path)
    loaded = load(path)
    assert type(loaded) is estimator
    assert loaded.get_params() == fitted.get_params()
    assert loaded.components_.dtype == dtype
    assert_close_to_scale(loaded.components_, fitted.components_, 0)
    assert_close_to_scale(loaded.transform(x), fitted.transform(backend(x)), 1e-5)
    assert loaded.noise_variance_ == fitted.noise_variance_


@pytest.mark.parametrize("seen", [0, 1, 50])
def test_a_stream_resumes(backend, path, seen):
    IncrementalPCA(2, compute_dtype=np.float64).partial_fit(backend(X[:seen])).save(
        path
    )
    assert_same_fit(load(path).partial_fit(backend(X[seen:])), PCA(2).fit(X), 1e-5)


def test_a_generator_is_saved_as_the_fixed_seed(path):
    PCA(2, random_state=np.random.default_rng(0)).fit(X).save(path)
    assert load(path).random_state is None


@estimators
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies(backend, estimator, clone):
    fitted = estimator(2, whiten=True).fit(backend(X))
    scores = fitted.transform(backend(X))
    assert_close_to_scale(clone(fitted).transform(backend(X)), scores, 0)
    assert backend.library == "strict" or backend.holds(clone(fitted).components_)
    assert clone(estimator(4)).n_components == 4


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_format_1(suffix):
    def read(name):
        file = SAVED / f"{name}-1.{suffix}"
        return pickle.loads(file.read_bytes()) if suffix == "pickle" else load(file)

    fitted, right = read("pca"), reference(ROWS, standardize=True)
    assert repr(fitted) == "PCA(n_components=2, whiten=True, standardize=True)"
    assert list(fitted.feature_names_in_) == ["a", "größe", "$c", "d"]
    assert_close_to_scale(fitted.transform(ROWS), right.scores(2, True), 1e-12)
    assert_close_to_scale(fitted.score_samples(ROWS), right.log_density(2), 1e-12)
    stream = read("stream")
    assert_close_to_scale(
        stream.explained_variance_, reference(ROWS[:8]).variances[:2], 1e-6
    )
    stream.partial_fit(ROWS[8:].astype(f4))
    assert_close_to_scale(stream.transform(ROWS), reference(ROWS).scores(2), 1e-5)


def test_pickled_results():
    result, summary = pickle.loads((SAVED / "results-1.pickle").read_bytes())
    assert_close_to_scale(result.scores, reference(ROWS).scores(2), 1e-12)
    old, new = (
        str(each).splitlines() for each in (summary, PCA(2).fit(ROWS).summary())
    )
    del old[3], new[3]  # the headings, which a pickle keeps as they were
    assert [line.split() for line in old] == [line.split() for line in new]
    assert pickle.loads(pickle.dumps(result))._fields == result._fields


@pytest.mark.parametrize(
    "old", sorted(SAVED.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_any_older_file_is_saved_again_in_the_one_format(old, path):
    (before := load(old)).save(path)
    (header, arrays), after = files.read(path), load(path)
    assert header["format"] == files.FORMAT
    assert header["params"].keys() == before.get_params().keys()
    for name, x in files.read(old)[1].items():
        assert name.startswith("labels") or arrays[name].shape == x.shape
    assert_close_to_scale(after.components_, before.components_, 1e-12)
    np.testing.assert_array_equal(after.mean_, before.mean_)
    fits = (each.unstack()[-1] if each.stack_axis else each for each in (after, before))
    assert len({str(each.summary()) for each in fits}) == 1


def rewrite(path, change):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["anypca"])
        arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
    change(header, arrays)
    save_file(arrays, path, {"anypca": json.dumps(header)})


def resign(path, change):
    header, arrays = files.read(path)
    change(header, arrays)
    files.write(path, header, arrays)


DAMAGE = {
    "truncated": lambda p: p.write_bytes(p.read_bytes()[:-5]),
    "damaged or not": lambda p: p.write_bytes(pickle.dumps(PCA())),
    "not one of anypca's": lambda p: save_file({"weight": X}, p),
    "checksum": lambda p: rewrite(p, lambda _, a: a["model.mean"].fill(0)),
    "altered": lambda p: rewrite(p, lambda h, _: h["params"].update(whiten=True)),
    "format 99, newer.*Upgrade": lambda p: rewrite(p, lambda h, _: h.update(format=99)),
    "not valid": lambda p: resign(p, lambda h, _: h.update({"class": "Other"})),
    "mean has shape": lambda p: resign(p, lambda _, a: a.update({"model.mean": X})),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file(path, cause):
    PCA(2).fit(X).save(path)
    DAMAGE[cause](path)
    with pytest.raises(ValueError, match=f"Cannot load .*fit.safetensors.*{cause}"):
        load(path)


def test_a_missing_file_or_folder(path):
    with pytest.raises(FileNotFoundError, match="fit.safetensors"):
        load(path)
    with pytest.raises(FileNotFoundError, match="fit.safetensors"):
        PCA(2).fit(X).save(path / "inner")


def test_a_failed_save_changes_nothing(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"before")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        PCA(2).fit(X).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"before"]


class Narrow(io.RawIOBase):
    """An unbuffered file that moves 100 bytes at a time, until its room is used up."""

    def __init__(self, room, when_full=None):
        self.content, self.room, self.when_full = io.BytesIO(), room, when_full

    def write(self, part):
        if self.content.tell() >= self.room:
            return self.when_full
        return self.content.write(part[:100])

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:100])


def test_a_file_that_takes_a_part_at_a_time():
    PCA(2).fit(X).save(file := Narrow(10**6))
    file.content.seek(0)
    assert_close_to_scale(load(file).transform(X), reference(X).scores(2), 1e-5)
    for when_full in (0, None):
        with pytest.raises(OSError, match="took only 300 of"):
            PCA(2).fit(X).save(Narrow(300, when_full))


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_a_long_header_goes_into_a_tensor(path, monkeypatch, estimator):
    monkeypatch.setattr(files, "_LONGEST_TEXT", 200)
    fitted = estimator(2, feature_weight=np.arange(1.0, 6)).fit(X)
    fitted.save(path)
    with safe_open(path, "numpy") as file:
        assert len(file.metadata()["anypca"]) < 200
    assert_close_to_scale(load(path).transform(X), fitted.transform(X), 0)


def test_millions_of_feature_weights(path, request):
    if request.config.option.scale == 1:
        pytest.skip("runs in the stress session")
    x = np.random.default_rng(0).random((4, 721 * 1440 * 6), np.float32)
    fitted = PCA(1, feature_weight=x[0].astype(float) / 3).fit(x[1:])
    fitted.save(path)
    assert_close_to_scale(load(path).transform(x), fitted.transform(x), 0)


def test_metadata_that_is_too_long_for_safetensors_still_opens(path):
    PCA(2).fit(X).save(path)
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    text = content[8 : 8 + size].replace(b'"anypca":"', b'"anypca":"' + b" " * 10**8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[8 + size :])
    assert_same_fit(load(path), PCA(2).fit(X), 0)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_only_attributes_that_describe_the_values_are_saved(path, estimator):
    xr = pytest.importorskip("xarray")
    attrs = {"units": "K", "history": "made in /home/private", "reader": object()}
    field = xr.DataArray(
        X, {"band": ("band", range(5), attrs)}, ("time", "band"), attrs=attrs
    )
    fitted = estimator(2).set_output(transform="xarray").fit(field)
    fitted.save(path)
    assert b"private" not in path.read_bytes() + fitted.state_dict()["anypca"].encode()
    assert load(path).mean_.attrs == load(path).mean_.band.attrs == {"units": "K"}
    assert fitted.mean_.attrs == attrs


def test_merged_streams_count_the_rows_of_an_all_reduce_once(path):
    stream = IncrementalPCA(2).fit(X[:60])
    state = stream._state
    stream._state = replace(
        state,
        local=None,
        local_origins=state.shared_origins,
        shared=state.local,
        shared_origins=state.local_origins,
    )
    stream.save(path)
    both = load(path).partial_fit(X[60:70]).merge(load(path).partial_fit(X[70:]))
    assert both.n_samples_seen_ == 80
    assert_close_to_scale(both.transform(X), reference(X).scores(2), 1e-5)


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_ordinary_permissions_and_links(path):
    fitted, plain, link = PCA(2).fit(X), path.with_name("plain"), path.with_name("link")
    plain.touch()
    fitted.save(str(path))
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    fitted.save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_importing_and_loading_need_no_optional_library():
    script = f"""
import sys, anypca
fitted = anypca.load({str(SAVED / "pca-1.safetensors")!r})
dated = anypca.load({str(SAVED / "levels-3.safetensors")!r})
dated.transform([[1, 2, 3, 4]]), dated.feature_names_in_, dated.summary()
dated.to_projection().transform([1, 2, 3, 4])
fitted.fit_transform([[1, 2], [3, 5], [4, 4]])
anypca.plot.to_rgb([[1, 2, 3]]), anypca.stats.control_limits
optional = "torch cupy jax dask scipy sklearn matplotlib pandas polars pyarrow".split()
assert not sys.modules.keys() & optional, sys.modules.keys() & optional
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_subclass_is_saved_as_its_base(tmp_path):
    class Mine(PCA):
        def __init__(self, extra=1):
            super().__init__(2)
            self.extra = extra

    Mine().fit(X).save(tmp_path / "fit")
    assert_same_fit(load(tmp_path / "fit"), PCA(2).fit(X), 0)


def test_a_saved_effective_count():
    # Its first five rows have a weight of 1, and the others of 1e-6.
    stream, w = load(SAVED / "weighted-stream-1.safetensors"), [1] * 5 + [1e-6] * 7
    assert stream._state.local.counts.effective == pytest.approx(5, 1e-5)
    assert_close_to_scale(stream.transform(ROWS), reference(ROWS, w).scores(2), 1e-10)


def test_a_saved_projection_whose_mask_makes_it_span_its_rows():
    frozen = pickle.loads((SAVED / "projection-masked-1.pickle").read_bytes())
    z = ROWS - ROWS[:3].mean(axis=0)
    values, vectors = np.linalg.eigh(np.cov(ROWS[:3].T))
    right = z @ (vectors * (values + 0.1) ** -0.5) @ vectors.T
    assert_close_to_scale(frozen.transform(ROWS), right, 1e-10)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_a_saved_stream_that_kept_its_rows_resumes(suffix):
    path, wide = SAVED / f"wide-stream-6.{suffix}", np.tile(ROWS, 10)
    stream = pickle.loads(path.read_bytes()) if suffix == "pickle" else load(path)
    assert stream.solver_ == "gram"
    stream.partial_fit(wide[9:])  # the file has the rows before
    assert_close_to_scale(stream.transform(wide), reference(wide).scores(2), 1e-10)
    with pytest.raises(ValueError, match="rows in common"):
        stream.merge(load(SAVED / "wide-stream-6.safetensors"))


def test_a_saved_stream_of_deflated_batches_resumes():
    stream = load(SAVED / "deflated-stream-6.safetensors")
    x = falling(6_000, 48) * np.float32([300] + [1] * 47)
    stream.partial_fit(x[5_000:])  # the file has the rows before
    assert_each_close(stream.explained_variance_, reference(x).variances[:2], 1e-6)
    assert stream._state.local.errors.shape == (48,)


def test_a_saved_model_that_fills_gaps():
    fitted, x = (
        load(SAVED / "filler-6.safetensors"),
        np.c_[ROWS, ROWS[:, 0] - ROWS[:, 1]],
    )
    holed = np.where(np.eye(*x.shape[::-1]).T * [1, 1, 0, 0, 1], np.nan, x)
    # One component could not restore these: the model of the fit's own gaps does.
    assert fitted.n_components_ == 1
    assert_close_to_scale(fitted.impute(holed), x, 1e-6)


def test_a_saved_stream_without_moments():
    stream, wide = load(SAVED / "final-stream-6.safetensors"), np.tile(ROWS, 10)
    assert_close_to_scale(stream.transform(wide), reference(wide).scores(2), 1e-10)
    with pytest.raises(ValueError, match="too wide"):
        stream.partial_fit(wide)


def test_a_saved_selection_whose_header_is_a_tensor():
    fitted = load(SAVED / "long-header-6.safetensors")
    right = reference(ROWS).scores(3)[:, [2, 0]]
    assert_close_to_scale(fitted.transform(ROWS), right, 1e-10)
    assert "PC3" in str(fitted.summary())


def test_an_equinox_checkpoint_of_projections():
    eqx, jnp = pytest.importorskip("equinox"), pytest.importorskip("jax.numpy")
    other = jnp.asarray(falling(len(ROWS), 4))
    masked = {"whiten": "zca", "whiten_eps": 0.1, "sample_weight": jnp.ones(len(ROWS))}
    template = (
        PCA(2, whiten=True).fit(other).to_projection(),
        Projection.from_data(other, 2, whiten="zca", standardize=True),
        Projection.from_data(other, 3, **masked),  # saved with only three rows unmasked
    )
    values, vectors = np.linalg.eigh(np.cov(ROWS[:3].T))
    right = (
        reference(ROWS).scores(2, True),
        reference(ROWS, standardize=True).scores(2, "zca"),
        (ROWS - ROWS[:3].mean(axis=0)) @ (vectors * (values + 0.1) ** -0.5) @ vectors.T,
    )
    loaded = eqx.tree_deserialise_leaves(SAVED / "projections-1.eqx", template)
    for frozen, scores in zip(loaded, right, strict=True):
        for run in (Projection.transform, eqx.filter_jit(Projection.transform)):
            assert_close_to_scale(run(frozen, jnp.asarray(ROWS, f4)), scores, 1e-4)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize("name", ["ignored-2", "ignored-stream-1"])
def test_a_saved_fit_with_arguments_that_had_no_effect(name, suffix):
    path = SAVED / f"{name}.{suffix}"
    fitted = pickle.loads(path.read_bytes()) if suffix == "pickle" else load(path)
    assert_close_to_scale(fitted.transform(ROWS), reference(ROWS).scores(2), 1e-10)
    assert repr(fitted) == f"{type(fitted).__name__}(n_components=2)"
    assert not vars(fitted).keys() & {"copy", "batch_size", "iterated_power"}


def test_a_saved_sketch_knows_that_it_dropped_variance():
    x = falling(400, 30, float)
    stream = IncrementalPCA(2, sketch_size=4).fit_batches(np.split(x, 8))
    loaded = through_a_file(stream)
    rest = x.var(axis=0, ddof=1).sum() - loaded.explained_variance_.sum()
    assert loaded.noise_variance_ == pytest.approx(rest / 28, rel=1e-10)
    with pytest.raises(ValueError, match="larger sketch_size"):
        loaded.set_params(n_components=0.99).transform(x)
