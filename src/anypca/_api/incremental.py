"""The streaming estimator."""

import copy
import math
import operator
import os
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import Any, Generic, Literal, NamedTuple, Self, cast
from weakref import WeakKeyDictionary

from .._backends import HOST, Array, ArraySpec, ArrayT, is_complex, memory, spec_of
from .._backends.tracing import outside_trace, uncompiled
from .._core.accuracy import PROMISES
from .._data.matrix import ProgressBar
from .._data.stack import Stack
from .._docs import documented
from .._errors import NotFittedError, check_enough, check_width
from .._fit.stream.fading import faded_weights
from .._fit.stream.pieces import with_pieces
from .._fit.stream.solving import error_bound, judged
from .._fit.stream.stacked import Stacked, start_stack
from .._fit.stream.state import Stream, start
from .._fit.stream.waiting import Intake
from .._inputs import Input, Sequences, batches_of, features_of, is_plain_matrix
from .._inputs.given import source_of
from .._io import records
from .._io.labels import to_text
from .._labels import Labels, fuller
from .._model.apply import check_whitening
from .._model.model import Model, PerFit
from .._options import Count, Options, Whiten, amount, count, product_bits
from .._shapes import Axis, as_tuple, check_stack
from .attributes import fitted
from .batch import PCA
from .estimator import Estimator
from .joining import IS_FINAL, Description, check_match, described, needs_naming

# Feeding takes turns. The locks are kept here, as none can be copied or pickled.
_LOCKS: "WeakKeyDictionary[IncrementalPCA, Any]" = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a child lacks the threads that would release them
    os.register_at_fork(after_in_child=_LOCKS.clear)


class _Fields(NamedTuple, Generic[ArrayT]):
    weight: int | float | Any
    mean: ArrayT
    covariance: ArrayT


@documented
class StreamMoments(_Fields[ArrayT]):
    """The named tuple that `IncrementalPCA.moments` returns.

    Parameters
    ----------
    $stream_moments
    """

    __module__ = "anypca"  # the name that pickles record
    # What `frechet_distance` must know of the stream. The labels are as a `Projection`'s.
    _labels: str | None = None
    _is_centred = True
    _bits = 64


@documented
class IncrementalPCA(Estimator):
    """Principal component analysis of data that arrives in batches.

    It keeps the mean and the covariance matrix of the samples so far, so any split into
    batches gives the same result as `PCA`. If that matrix is too large, set
    `sketch_size` for an approximate result, or pass all the samples to `fit`.

    The components are computed when a result is first read. So `set_params` can change
    `n_components` or the whitening afterwards, without a second pass over the data.

    Parameters
    ----------
    $estimator_options
    compute_dtype : {"float32", "float64"} or None, default=None
        The precision in which batches are multiplied. With None, each batch gets the
        cheapest products that are accurate enough for `n_components`, and asking for
        more components later may raise an error. `"float64"` serves any number.
    sketch_size : int or "auto", default="auto"
        How many directions to keep in place of the covariance matrix, which makes the
        result approximate. With `"auto"` the result is exact. The first batch fixes the
        size. With a sketch, the only rule that `n_components` may name is `"kaiser"`.
    half_life : float or None, default=None
        For data that drifts: a sample's weight halves each time that this many further
        samples have arrived. With None, nothing is forgotten.
    $verbose

    Attributes
    ----------
    $fitted_attributes
    n_samples_seen_ : int or float
        The same as `n_samples_`, under scikit-learn's name.
    error_bound_ : float
        An upper bound on the absolute error of each explained variance. Read it to
        judge a sketch.

    Notes
    -----
    $attribute_notes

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
    _is_one_of_many = False  # as in `Intake`

    def __init__(
        self,
        n_components: Count = None,
        *,
        max_components: int | None = None,
        whiten: Whiten = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 0.5,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        feature_axis: Axis = None,
        stack_axis: Axis = None,
        feature_weight: Any = None,
        compute_dtype: Any = None,
        sketch_size: int | Literal["auto"] = "auto",
        half_life: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.feature_axis = feature_axis
        self.stack_axis = stack_axis
        self.feature_weight = feature_weight
        self.compute_dtype = compute_dtype
        self.sketch_size = sketch_size
        self.half_life = half_life
        self.verbose = verbose

    @uncompiled
    @documented
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Forget all earlier batches, and find the principal components of `X`.

        $fit
        """
        try:
            with self._progress("block") as bar:
                stream = self._extended(None, X, sample_weight, (y,), bar).settled()
        except memory.WorkspaceError:
            is_plain = self.sketch_size == "auto" and self.stack_axis is None
            if self.half_life or not is_plain:
                raise
            stream = self._final(X, sample_weight)
        options = self._options(stream.names, is_complex=stream.is_complex)
        if not stream.weight:
            check_enough(sample_weight is not None, 0, options.ddof)
        stream.check_solvable(options, faded=bool(self.half_life))
        check_whitening(stream.model(options), self._whitening())
        with self._turn():
            self._state = stream
        return self

    @uncompiled
    @documented
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Add one batch of samples, of any size.

        The first batch that has samples decides the library, device and type of the
        results. No gradient passes through the fit.

        Parameters
        ----------
        $fit_arguments

        $returns_self

        Raises
        ------
        ValueError
            If the batch is not finite, has other features than the earlier batches, or
            is complex while they were real. Nothing is then added from it. Also if there
            is no `sketch_size`, and the covariance would not fit in memory.
        """
        number = self._state.batches if self._state else 0
        return self._add(f"batch {number} of the stream", X, sample_weight, (y,))

    @uncompiled
    @documented
    def fit_batches(self, iterable: Iterable[Any]) -> Self:
        """Add every batch of an iterable to the samples seen so far.

        Parameters
        ----------
        iterable : iterable of arrays of shape (n_samples, n_features)
            The batches, such as a generator, a `DataLoader`, a Parquet file or an Arrow
            data set. If a batch is a tuple like `(X, y)`, its first item is used. If it
            is a list of sequences of different lengths, all are. For weights or masks,
            call `partial_fit` instead.

        $returns_self

        Raises
        ------
        ValueError
            If `partial_fit` would refuse a batch, or its items could be either sequences
            or `(X, y)`. The batches before it stay counted, as they do after an interrupt.
        TypeError
            If a batch is a mapping.

        Examples
        --------
        >>> import numpy as np
        >>> from anypca import IncrementalPCA
        >>> rng = np.random.default_rng(0)
        >>> batches = (rng.random((100, 8)) for _ in range(5))
        >>> IncrementalPCA(2).fit_batches(batches).n_samples_seen_
        500
        """
        axis, total, X = self._axis, None, None
        iterable = batches_of(iterable, axis)
        if self.verbose and isinstance(iterable, Sized):
            with suppress(TypeError):  # a DataLoader over a stream has no length
                total = len(iterable)
        with self._progress("batch", total) as bar:
            for number, batch in enumerate(iterable):
                X, others = features_of(batch, axis, isinstance(X, Sequences))
                self._add(f"batch {number}", X, None, others)
                if bar is not None:
                    bar.update()
        return self

    @uncompiled
    @documented
    def merge(self, other: "IncrementalPCA") -> Self:
        """Add the samples that another `IncrementalPCA` has seen.

        Parameters
        ----------
        other : IncrementalPCA
            An estimator from any process, library or device. It is not changed.

        $returns_self

        Raises
        ------
        ValueError
            If the two differ in their features, `center`, `standardize`, `ddof` or
            `half_life`, or if only one is a sketch or complex. Also if they have samples
            in common, because both come from one copy, checkpoint or earlier merge.
        TypeError
            If `other` is not an `IncrementalPCA`.

        Examples
        --------
        >>> from anypca import IncrementalPCA
        >>> first = IncrementalPCA(1).partial_fit([[2, 0, 1], [3, 2, 2]])
        >>> second = IncrementalPCA(1).partial_fit([[4, 4, 3], [5, 6, 4]])
        >>> first.merge(second).n_samples_seen_
        4
        """
        if not isinstance(other, IncrementalPCA):
            raise TypeError(
                f"Cannot merge a {type(other).__name__}: only an IncrementalPCA keeps "
                "the moments."
            )
        if other is self:
            raise ValueError("Merging a stream into itself would count each row twice.")
        with self._turn():
            other = copy.copy(other)  # another thread may be feeding it
            check_match(
                self._description(self._state), other._description(other._state)
            )
            if (theirs := other._state) is None:
                return self
            mine = self._state or theirs.blank()
            labels = fuller(mine.names, theirs.names)
            options = self._options(labels, is_complex=theirs.is_complex)
            both = replace(mine.joined(theirs, options), names=labels)
            return self._take(both, other._axis, other._stack_axis)

    @uncompiled
    @documented
    def moments(self) -> StreamMoments[Any]:
        """Return the mean and the covariance of the samples so far.

        Nothing is decomposed. The result follows `center` and `ddof`, and is in the units
        of the data whatever `standardize` and `feature_weight` are. Its arrays have the
        device's widest float type. They are accurate enough for `n_components`, so leave
        that at None if every direction matters, as it does for an inverse.

        Returns
        -------
        $stream_moments

        Raises
        ------
        ValueError
            If there are too few samples for `ddof`, or the stream has kept no covariance,
            as a sketch has not.

        Examples
        --------
        >>> from anypca import IncrementalPCA
        >>> stream = IncrementalPCA().partial_fit([[0, 0], [2, 4]])
        >>> weight, mean, covariance = stream.moments()
        >>> weight, mean.tolist(), covariance.round(2).tolist()
        (2, [1.0, 2.0], [[2.0, 4.0], [4.0, 8.0]])
        """
        fixed = copy.copy(self)  # another thread may be feeding this one
        fixed._state = stream = self._settled()
        if stream.is_final:
            raise ValueError("This fit is too wide to have kept its covariance.")
        options, labels = fixed._options(), fixed._labels
        with outside_trace(), stream.output.exact():
            found = StreamMoments(
                fixed.n_samples_, *stream.mean_and_covariance(options)
            )
        found._labels = None if labels is None else to_text(labels)
        found._is_centred, found._bits = options.center, stream.output.bits
        return found

    @documented
    def load_state_dict(self, state: Any) -> Self:
        """Restore the options and the fit from what `state_dict` returned.

        $load_state_dict
        """
        with self._turn():
            return super().load_state_dict(state)

    @documented
    def select(self, components: Any) -> PCA:
        """Return a `PCA` that keeps only some of the components.

        $select
        """
        return cast(PCA, self._selected(components))

    @fitted
    def error_bound_(self) -> float | Any:
        """An upper bound on the absolute error of each explained variance."""
        model, stream = self._model(), self._settled()
        if stream.stack:
            bounds = [each.error_bound_ for each in self.unstack()]
            return HOST.xp.reshape(bounds, stream.stack)
        if stream.is_final:
            first = float(model.spectrum.variances[0])
            return PROMISES[model.spec.bits].tolerance * first
        with stream.output.exact():
            return error_bound(stream.moments(), model)

    @fitted
    def n_samples_seen_(self) -> int | float | Any:
        """The number of samples so far, or the sum of their weights."""
        return self.n_samples_

    def _weight(self) -> PerFit:
        stream: Stream = self._fitted()
        if isinstance(stream, Stacked):
            return cast(Stacked, self._settled() if self.half_life else stream).weights
        is_fading = stream.waiting and stream.waiting.intake.half_life
        return (self._settled() if is_fading else stream).weight

    def _turn(self) -> Any:
        """Return the lock under which the state is read and replaced."""
        return _LOCKS.get(self) or _LOCKS.setdefault(self, RLock())

    def _add(
        self, label: str, X: Any, sample_weight: Any, others: Sequence[Any] = ()
    ) -> Self:
        with self._turn():
            try:
                self._state = self._with_batch(X, sample_weight, others)
            except (ValueError, TypeError) as error:
                kinds = memory.WorkspaceError, TypeError, ValueError
                kind = next(kind for kind in kinds if isinstance(error, kind))
                raise kind(f"{error} Nothing was added from {label}.") from error
        return self

    def _with_batch(self, X: Any, sample_weight: Any, others: Sequence[Any]) -> Stream:
        stream, is_weighted = self._state, sample_weight is not None
        if is_weighted or self.feature_weight is not None or not is_plain_matrix(X):
            return self._extended(stream, X, sample_weight, others)
        kind = (spec := spec_of(X)), X.dtype, *PARAMETERS(self)
        if stream and stream.last and all(map(operator.is_, kind, stream.last)):
            with spec.exact():
                if more := stream.with_more(spec.fastest_view(X)):
                    return more
        stream = self._extended(stream, X, None, others)
        is_reshaped = stream.names or stream.is_complex or self._axis not in (None, -1)
        waits = stream.waiting and X.shape[0] and not is_reshaped
        return replace(stream, last=kind) if waits else stream

    def _take(self, joined: Stream, axis: Axis, stack_axis: Axis) -> Self:
        """Keep a stream that has others' rows, and their axes if this is blank."""
        if self._state is None and self.stack_axis is None:
            self.stack_axis = stack_axis
        is_needed = needs_naming(axis) or stack_axis is not None
        if self._state is None and self._axis is None and is_needed:
            self.feature_axis = axis
        self._state = joined
        return self

    def _final(self, X: Any, sample_weight: Any) -> Stream:
        """Fit as `PCA` does, which needs no covariance."""
        batch = self._as_batch().set_params(whiten=False)
        model = batch.fit(X, sample_weight=sample_weight)._model()
        with model.spec.exact():
            stream = Stream(
                like=model.spec.zeros(0),
                d=model.d,
                names=model.names,
                is_complex=model.is_complex,
                batches=1,
                is_final=True,
            )
        stream.solved[self._options(model.names, is_complex=model.is_complex)] = model
        return stream

    def _extended(
        self,
        stream: Stream | None,
        X: Any,
        sample_weight: Any,
        others: Sequence[Any],
        bar: ProgressBar | None = None,
    ) -> Stream:
        if stream is not None and stream.is_final:
            raise ValueError(IS_FINAL)
        known: Any = None if stream is None else stream.names
        if stream is not None and len(stream.stack) != len(as_tuple(self._stack_axis)):
            raise ValueError(
                f"stack_axis={self.stack_axis} does not suit this stream, whose stack has "
                f"the shape {stream.stack}. Set it back, or start again."
            )
        if self.stack_axis is not None:
            rows, output = self._stack_to_fit(X, known, sample_weight, others)
            return self._with_stack(stream, rows, output, bar)
        given = self._read_to_fit(X, known, sample_weight, others)
        if not given.groups:
            return self._with_rows(stream, given, bar)
        if self.half_life:
            raise ValueError(
                "half_life needs rows in order, which a DTensor's are not."
            )
        from . import ranks

        local = partial(self._with_rows, stream, given, bar)
        stream = ranks.across(given.groups, local, self._description)
        with stream.output.exact():
            return stream.checked(
                self._options(stream.names, is_complex=stream.is_complex)
            )

    def _with_rows(
        self, stream: Stream | None, given: Input, bar: ProgressBar | None
    ) -> Stream:
        x, names = given.x, fuller(stream and stream.names, given.labels)
        stream, intake = self._for_batch(stream, names, is_complex(x))
        options = intake.options
        ordered = bool(self.half_life)
        if source := source_of(x, given.axis, given.weights, ordered=ordered):
            with source.spec.exact():
                stream = self._checked(
                    stream,
                    source.spec,
                    source.d // (1 + source.is_complex),
                    names,
                    options,
                )
            return with_pieces(stream, source, names, intake, bar).with_origin()
        with (spec := given.spec).exact():
            data = given.rows(names, as_complex=options.is_complex, bar=bar)
            stream = self._checked(
                stream, spec, data.d // options.parts, names, options
            )
            return stream.add(data, intake).with_origin()

    def _with_stack(
        self,
        stream: Stream | None,
        rows: Stack,
        spec: ArraySpec,
        bar: ProgressBar | None,
    ) -> Stream:
        stream, intake = self._for_batch(stream, rows.names, rows.is_complex)
        options = intake.options
        options.dimension(math.prod(rows.features) * options.parts)
        rows = replace(rows, is_complex=options.is_complex)
        if stream is not None:
            check_stack(rows.shape, stream.stack, self._stack_axis)
        with spec.exact():
            stream = self._checked(
                stream, spec, rows.d // options.parts, rows.names, options
            )
            if not (isinstance(stream, Stacked) and stream.weight):
                stream = start_stack(stream, rows.shape, rows.data_ndim)
            return stream.with_batch(rows, intake, bar)

    def _for_batch(
        self, stream: Stream | None, names: Labels | None, is_complex: bool
    ) -> tuple[Stream | None, Intake]:
        """Return the stream that a batch is to join, and how to measure the batch."""
        if stream is not None and not stream.weight and stream.is_complex != is_complex:
            stream = None  # an empty batch decides no type
        if stream is not None and is_complex and not stream.is_complex:
            raise ValueError(
                "Complex data not supported by this stream, which began with real data. "
                "Convert its first batch to a complex type."
            )
        is_complex = is_complex if stream is None else stream.is_complex
        return stream, Intake(
            options=self._options(names, is_complex=is_complex),
            bits=product_bits(self.compute_dtype),
            half_life=self.half_life,
            is_one_of_many=self._is_one_of_many,
        )

    def _checked(
        self,
        stream: Stream | None,
        spec: ArraySpec,
        d: int,
        names: Labels | None,
        options: Options,
    ) -> Stream:
        """Return a stream that can take rows of d features in `spec`."""
        if isinstance(asked := options.n_components, int) and asked > d:
            raise ValueError(
                f"n_components={self.n_components} is more than n_features={d}. Ask for at "
                f"most {d}, or leave it at None and set max_components."
            )
        if stream is None:
            size = 0 if self.sketch_size == "auto" else int(self.sketch_size)
            parts = options.parts
            return start(spec, d * parts, names, size * parts, options.is_complex)
        check_width(d, stream.n_features, self._name)
        if not stream.weight:  # an empty batch decides no type
            stream = replace(stream, like=spec.zeros(0))
        return stream if names is stream.names else replace(stream, names=names)

    def _description(self, stream: Stream | None) -> Description:
        labels, is_complex = stream and stream.names, bool(stream and stream.is_complex)
        options = self._options(labels, is_complex=is_complex)
        return described(stream, options, self._axis, self._stack_axis, self.half_life)

    def _options(self, labels: Any = ..., **more: Any) -> Options:
        product_bits(self.compute_dtype)
        if not isinstance(self.sketch_size, str) or self.sketch_size != "auto":
            count("sketch_size", self.sketch_size)
        if self.half_life is not None and not amount("half_life", self.half_life):
            raise ValueError(
                "half_life=0 would forget every row. Use None, or a count of rows."
            )
        return super()._options(labels, **more)

    def _settled(self) -> Stream:
        stream: Stream = self._fitted()
        if (settled := stream.settled()) is not stream:
            with self._turn():
                if self._state is stream:  # or else a batch has arrived meanwhile
                    self._state = settled
        return settled

    @uncompiled
    def _model(self) -> Model:
        stream, options = self._settled(), self._options()
        try:
            stream.check_solvable(options, faded=bool(self.half_life))
        except ValueError as error:
            raise NotFittedError(f"The stream cannot be solved yet. {error}") from None
        return stream.model(options)

    def _weights_in_fit(self, w: Array | None, n: int) -> Array | None:
        if not self.half_life:
            return w
        spec = self._model().spec.accumulation
        return faded_weights(spec, spec.ones(n) if w is None else w, self.half_life)

    def _with_model(self, model: Model) -> Stream:
        stream = replace(self._settled())
        stream.solved[self._options()] = model
        return stream

    def _unstacked(self) -> list[Stream]:
        stream = cast(Stacked, self._settled())
        with stream.output.exact():
            return stream.unstacked()

    def _holding(self, model: Model) -> PCA:
        return self._as_batch()._holding(model)

    def _as_batch(self) -> PCA:
        shared = PCA._defaults().keys() & IncrementalPCA._defaults().keys()
        other = PCA(**{name: getattr(self, name) for name in shared})
        return other.set_output(**getattr(self, "_sklearn_output_config", {}))

    def _moved(self, spec: ArraySpec) -> Stream:
        return self._settled().to(spec)

    def _record(self) -> records.Record:
        return records.from_stream(self._settled())

    def _restore(self, header: records.Header, arrays: records.Arrays) -> None:
        self._state = stream = records.to_stream(header, arrays)
        if stream.weight and not stream.judged_for:  # it was saved without that record
            with suppress(ValueError):  # a pickle may hold options that are not valid
                options = judged(
                    self._options(), for_all=self.compute_dtype is not None
                )
                self._state = replace(stream, judged_for=frozenset([options]))
                self._state.solved.update(stream.solved)


PARAMETERS = operator.attrgetter(*IncrementalPCA._defaults())
