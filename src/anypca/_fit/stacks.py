"""Fit each matrix of a stack: many at once where they can be, and otherwise alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._backends import ArraySpec
from .._data import DataMatrix
from .._data.matrix import ProgressBar
from .._data.stack import Stack, in_threads, matrix_name
from .._errors import within
from .._model import stacks
from .._model.model import Model
from .._options import FOR_REAL_NOISE, Options
from .._shapes import Shape
from . import pipeline

Result = TypeVar("Result")


def fit(
    stack: Stack, options: Options, output: ArraySpec, bar: ProgressBar | None
) -> Model:
    def of(data: DataMatrix) -> Model:
        model = pipeline.fit(data, options, output, store_in=data.spec).model
        if bar is not None:
            bar.update(data.batch[0] if data.batch else 1)
        return model

    options.dimension(stack.d)  # a wrong length is no matrix's fault
    if bar is not None:
        bar.reset(total=stack.count)
    is_alike = stack.shares_weights and can_be_batched(options)
    parts = over_chunks(
        stack,
        (lambda span: of(stack.some(span))) if is_alike else None,
        lambda at: of(stack.one(at)),
    )
    model = stacks.joined(parts, stack.shape)
    model = model if model.spec is output else model.to(output)
    return replace(model, names=stack.names, data_ndim=stack.data_ndim)


def can_be_batched(options: Options) -> bool:
    """Some rules and solvers work on one matrix at a time."""
    is_direct = options.solver in ("auto", "covariance_eigh", "gram")
    return is_direct and options.n_components not in FOR_REAL_NOISE


def over_chunks(
    stack: Stack,
    together: Callable[[slice], Result] | None,
    alone: Callable[[int], Result],
) -> list[Result]:
    """Return the results for chunks of matrices, or for single ones, in order."""
    if together is None or stack.is_large:
        return together_or_alone(stack.shape, slice(0, stack.count), None, alone)
    spans = stack.chunks()
    results = in_threads(
        lambda span: together_or_alone(stack.shape, span, together, alone),
        spans,
        stack.workers(len(spans)),
    )
    return [result for chunk in results for result in chunk]


def together_or_alone(
    shape: Shape,
    span: slice,
    together: Callable[[slice], Result] | None,
    alone: Callable[[int], Result],
) -> list[Result]:
    """Take matrices alone if they fail together, so that an error names the right one."""
    if together:
        try:
            return [together(span)]
        except ValueError:
            pass
    results = []
    for at in range(span.start, span.stop):
        try:
            results.append(alone(at))
        except ValueError as error:
            raise within(matrix_name(shape, at), error) from None
    return results
