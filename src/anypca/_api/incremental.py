"""The streaming estimator."""

import math
from collections.abc import Iterable, Sized
from contextlib import suppress
from dataclasses import replace
from threading import RLock
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

from .._backends import ArraySpec, memory, spec_of
from .._core.model import Model
from .._data import matrix_of
from .._data.matrix import ProgressBar
from .._errors import NotFittedError, check_enough, check_width, warn
from .._fit.project import check_whitening
from .._fit.stream.pieces import with_pieces
from .._fit.stream.sketching import sketch_size_for
from .._fit.stream.solving import error_bound
from .._fit.stream.state import Stream, start
from .._fit.stream.waiting import Intake
from .._interop import frames, xarray
from .._interop.loaders import features_of
from .._interop.sources import source_of
from .._io import records
from .._options import Count, Names, Options, Whiten, amount, axis, count, product_bits
from .attributes import fitted
from .estimator import Estimator

# Feeding takes turns. The locks are kept here, as none can be copied or pickled.
_LOCKS: "WeakKeyDictionary[IncrementalPCA, Any]" = WeakKeyDictionary()


class IncrementalPCA(Estimator):
    """PCA in one pass, over batches of any size: exact in d × d memory, or sketched.

    Batches only accumulate. The solve happens when a result is first read, so the
    options that it shares with `PCA` can be changed afterwards with no second pass.

    Parameters
    ----------
    batch_size : int or None
        Accepted as in scikit-learn. It changes neither result nor memory: `fit`
        reads in bounded blocks of its own.
    compute_dtype : "float32", "float64" or None
        The precision of the products. None takes float32 for a float32 batch where
        that resolves `n_components`; "float64" also serves any later choice.
    sketch_size : "auto" or int
        How many directions to keep in place of the d × d covariance. "auto" keeps it
        whole up to 16,384 features, and max(256, 8 * n_components) directions beyond.
        It is settled when a stream starts.
    half_life : float or None
        A row's weight halves for each `half_life` rows that follow it.

    Examples
    --------
    >>> from anypca import IncrementalPCA
    >>> stream = IncrementalPCA(1).partial_fit([[2, 0, 1]])
    >>> stream = stream.partial_fit([[3, 2, 2], [4, 4, 3], [5, 6, 4]])
    >>> stream.explained_variance_.round(2).tolist()
    [10.0]
    """

    __module__ = "anypca"  # the name that pickles record
    _state: Stream | None
    sketch_size: int | Literal["auto"] = "auto"
    half_life: float | None = None

    def __init__(
        self,
        n_components: Count = None,
        *,
        whiten: Whiten = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 0.5,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        feature_axis: int | None = None,
        feature_weight: Any = None,
        batch_size: int | None = None,
        compute_dtype: Any = None,
        sketch_size: int | Literal["auto"] = "auto",
        half_life: float | None = None,
        copy: bool = True,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.feature_axis = feature_axis
        self.feature_weight = feature_weight
        self.batch_size = batch_size
        self.compute_dtype = compute_dtype
        self.sketch_size = sketch_size
        self.half_life = half_life
        self.copy = copy
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Start a new stream with all of `X`, and solve it."""
        grid = xarray.grid_of(X, axis(self.feature_axis))
        options = self._options(grid)
        with self._progress("block") as bar:
            stream = self._extended(None, X, sample_weight, grid, options, bar)
        stream = stream.settled()
        if not stream.weight:
            check_enough(sample_weight is not None, 0, options.ddof)
        stream.check_solvable(options, faded=bool(self.half_life))
        check_whitening(stream.model(options), self._whitening())
        return self._take(stream, None, grid)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        check_input: bool = True,
    ) -> Self:
        """Add one batch. A bad one raises and leaves no trace, whatever `check_input`."""
        number = self._state.batches if self._state else 0
        return self._add(f"batch {number} of the stream", X, sample_weight)

    def fit_batches(self, iterable: Iterable[Any]) -> Self:
        """Call `partial_fit` on each batch, adding to any rows seen before.

        Of a batch like `(X, y)` from a `DataLoader`, the first item is taken. After
        an error or interrupt, the batches before it stay counted.
        """
        if hasattr(iterable, "ndim") and (axis(self.feature_axis) or 0) > 0:
            raise TypeError(
                "fit_batches would take this array apart, which moves its feature axis. "
                "Pass it to fit or partial_fit."
            )
        total = None
        if self.verbose and isinstance(iterable, Sized):
            with suppress(TypeError):  # a DataLoader over a stream has no length
                total = len(iterable)
        with self._progress("batch", total) as bar:
            for number, batch in enumerate(iterable):
                self._add(f"batch {number}", features_of(batch), None)
                if bar is not None:
                    bar.update()
        return self

    def merge(self, other: "IncrementalPCA") -> Self:
        """Add the rows that `other` has seen, from any process, library or device."""
        if not isinstance(other, IncrementalPCA):
            raise TypeError(
                f"Cannot merge a {type(other).__name__}: only an IncrementalPCA keeps "
                "the moments."
            )
        if other is self:
            raise ValueError("Merging a stream into itself would count each row twice.")
        check_match(self._description(), other._description())
        if theirs := other._state:
            with _LOCKS.setdefault(self, RLock()):
                mine = self._state
                size = theirs.sketch_size
                stream = mine or start(theirs.output, theirs.d, None, size)
                both = stream.joined(theirs, self._options())
                self._take(both, mine, self._grid or other._grid)
        return self

    @fitted
    def error_bound_(self) -> float:
        """The most that any explained variance may be off, in the same units."""
        model, stream = self._model(), self._settled()
        with stream.output.exact():
            return error_bound(stream.moments(), model)

    @fitted
    def n_samples_seen_(self) -> int | float:
        """The number of samples so far, or the sum of their weights."""
        return self.n_samples_

    def _add(self, label: str, X: Any, sample_weight: Any) -> Self:
        with _LOCKS.setdefault(self, RLock()):
            before = self._state
            grid = self._grid or xarray.grid_of(X, axis(self.feature_axis))
            options = self._options(grid)
            try:
                stream = self._extended(before, X, sample_weight, grid, options)
            except (ValueError, TypeError) as error:
                kinds = memory.WorkspaceError, TypeError, ValueError
                kind = next(kind for kind in kinds if isinstance(error, kind))
                raise kind(f"{error} Nothing was added from {label}.") from error
            return self._take(stream, before, grid)

    def _take(
        self, stream: Stream, before: Stream | None, grid: xarray.Grid | None
    ) -> Self:
        newly = stream.lossy and not (before and before.lossy)
        if newly and self.sketch_size == "auto":
            warn(
                f"With {stream.d:,} features this stream keeps {stream.sketch_size} "
                "directions, so its results are now approximate; see error_bound_. For "
                "exact ones, call PCA.fit on a memmap, HDF5, zarr or Dask array. Setting "
                "sketch_size accepts this."
            )
        self._state, self._grid = stream, grid
        return self

    def _extended(
        self,
        stream: Stream | None,
        X: Any,
        sample_weight: Any,
        grid: xarray.Grid | None,
        options: Options,
        bar: ProgressBar | None = None,
    ) -> Stream:
        x, names = self._read(X, grid, fitting=True)
        frames.warn_of_row_order(X, sample_weight, "sample_weight")
        bits = product_bits(self.compute_dtype)
        intake = Intake(options=options, bits=bits, half_life=self.half_life)
        ordered = bool(self.half_life)
        if source := source_of(x, self.feature_axis, sample_weight, ordered=ordered):
            with source.spec.exact():
                stream = self._checked(stream, source.spec, source.d, names)
            return with_pieces(stream, source, names, intake, bar)
        with (spec := spec_of(x)).exact():
            data = matrix_of(x, self.feature_axis, names, fitting=True)
            stream = self._checked(stream, spec, data.d, names)
            return stream.add(data.replace(bar=bar).weighted(sample_weight), intake)

    def _checked(
        self, stream: Stream | None, spec: ArraySpec, d: int, names: Names | None
    ) -> Stream:
        """Return a stream that can take rows of d features in `spec`."""
        if isinstance(self.n_components, int) and self.n_components > d:
            raise ValueError(
                f"n_components={self.n_components} is more than n_features={d}. Ask "
                f"for at most {d}."
            )
        if stream is None:
            size = sketch_size_for(self.sketch_size, self.n_components, d)
            return start(spec, d, names, size)
        frames.check_names(names, stream.names)
        check_width(d, stream.d, self._name)
        if not (stream.waiting or stream.weight):  # an empty batch decides no type
            stream = replace(stream, like=spec.zeros(0))
        return stream if stream.names or not names else replace(stream, names=names)

    def _description(self) -> dict[str, Any]:
        """Return what must agree between streams that are joined."""
        stream, options = self._state, self._options()
        return {
            "center": options.center,
            "standardize": options.standardize,
            "ddof": options.ddof,
            "number of features": stream.d if stream else None,
            "being sketched": bool(stream.sketch_size) if stream else None,
            "half_life": self.half_life or math.inf,
            "coordinates": self._grid,
            "feature names": stream.names if stream else None,
        }

    def _options(self, grid: Any = ..., **more: Any) -> Options:
        product_bits(self.compute_dtype)
        if self.batch_size is not None:
            count("batch_size", self.batch_size)
        if not isinstance(self.sketch_size, str) or self.sketch_size != "auto":
            count("sketch_size", self.sketch_size)
        if self.half_life is not None and not amount("half_life", self.half_life):
            raise ValueError(
                "half_life=0 would forget every row. Use None, or a count of rows."
            )
        return super()._options(grid, **more)

    def _settled(self) -> Stream:
        stream: Stream = self._fitted().settled()
        return stream

    def _model(self) -> Model:
        stream, options = self._settled(), self._options()
        try:
            stream.check_solvable(options, faded=bool(self.half_life))
        except ValueError as error:
            raise NotFittedError(f"The stream cannot be solved yet. {error}") from None
        return stream.model(options)

    def _with_model(self, model: Model) -> Stream:
        stream = replace(self._settled())
        stream.solved[self._options()] = model
        return stream

    def _moved(self, spec: ArraySpec) -> Stream:
        return self._settled().to(spec)

    def _record(self) -> records.Record:
        header, arrays = records.from_stream(self._settled())
        return header | {"class": "IncrementalPCA"}, arrays

    def _restore(self, header: records.Header, arrays: records.Arrays) -> None:
        self._state = records.to_stream(header, arrays)


def check_match(mine: dict[str, Any], theirs: dict[str, Any]) -> None:
    for what, value in mine.items():
        if None not in (value, theirs[what]) and value != theirs[what]:
            raise ValueError(
                f"Cannot merge streams that differ in {what}: {value!r} and "
                f"{theirs[what]!r}. Feed both the same features, with the same options."
            )
