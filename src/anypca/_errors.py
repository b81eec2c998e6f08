"""Checks of shapes and counts, and shared errors and warnings."""

import contextlib
import math
import sys
import warnings
from functools import cache
from inspect import currentframe
from pathlib import Path
from types import TracebackType
from typing import Any

from ._backends.memory import WorkspaceError

_PACKAGE = str(Path(__file__).parent)
_CONTEXTLIB = contextlib.__file__  # it stands between `record` and the user's line
# Weights that were meant to sum to `ddof`, or to d, may miss it by this factor.
WEIGHT_ROUNDING = 1 + 1e-6
# If the weights sum to less than this multiple of `ddof`, they were probably meant as
# fractions, not as counts.
_SUSPICIOUS_WEIGHT = 1.05


class MissingValuesError(ValueError):
    """The data has missing values."""


class NotFittedError(ValueError, AttributeError):
    """An estimator or a layer was used before it was fitted.

    It is a `ValueError` and an `AttributeError`. Once scikit-learn is imported, that
    library's `NotFittedError` catches it too.

    Parameters
    ----------
    *args : object
        The message.
    """

    __module__ = "anypca"  # the name that tracebacks show

    def __new__(cls, *args: Any) -> Any:
        theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
        return super().__new__(_also(theirs) if theirs else cls, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFittedError, self.args


@cache
def _also(theirs: type) -> Any:
    """Return a subclass of our error and of scikit-learn's, so that both catch it."""
    return type("NotFittedError", (NotFittedError, theirs), {"__module__": "anypca"})


def within(part: str, error: ValueError) -> ValueError:
    kinds = MissingValuesError, WorkspaceError, ValueError
    kind = next(kind for kind in kinds if isinstance(error, kind))
    return kind(f"In {part}: {error}")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the user's line, however deep the call."""
    frame, level = currentframe(), 1
    while frame and frame.f_code.co_filename.startswith((_PACKAGE, _CONTEXTLIB)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def check_total(weight: float) -> None:
    if weight == math.inf:
        raise ValueError("The sum of sample_weight overflows. Scale the weights down.")


def check_width(found: int, expected: int, owner: str, what: str = "features") -> None:
    if found != expected:
        raise ValueError(
            f"X has {found} {what}, but {owner} is expecting {expected} {what} as "
            "input. Check the array, and feature_axis."
        )


def check_enough(n: int, weight: float, ddof: float, *, faded: bool = False) -> None:
    """Raise unless the divisor, the total weight minus `ddof`, is positive."""
    if n == 0:
        raise ValueError("X is empty: found 0 sample(s). Pass at least two rows.")
    if weight == 0:
        raise ValueError("sample_weight is all zero. Give some row a non-zero weight.")
    if weight <= ddof and weight == n:
        raise ValueError(
            f"X has {n} sample(s), too few for ddof={ddof:g}. Pass more rows, or "
            "lower ddof."
        )
    name = "The rows' weight, after half_life," if faded else "sample_weight"
    if weight <= ddof * WEIGHT_ROUNDING:
        raise ValueError(
            f"{name} sums to {weight:g}, too little for ddof={ddof:g}: variances divide "
            "by that sum less ddof. Scale the weights up, or use ddof=0."
        )
    if weight < _SUSPICIOUS_WEIGHT * ddof and weight != n:
        warn(
            f"{name} sums to {weight:g}, so variances divide by only "
            f"{weight - ddof:.2g}, which is that sum less ddof. If the weights are meant "
            "to sum to 1, use ddof=0."
        )


def needs_single(what: str) -> ValueError:
    return ValueError(
        f"{what} takes a single fit, but this is a stack. Call unstack(), and use the fits "
        "one by one."
    )


def no_stack(name: str) -> ValueError:
    return ValueError(f"This {name} is a single fit. Only a stack can be unstacked.")


def needs_real(what: str) -> ValueError:
    return ValueError(
        f"Complex data not supported by {what}, which is defined only for real numbers."
    )


def out_of_range(what: str, kind: str) -> ValueError:
    wider = "" if kind == "float64" else ", or convert it to a wider float type"
    return ValueError(f"{what} do not fit in {kind}. Change the units of X{wider}.")


class ExplainedFailures:
    """A context that rewords an array library's memory and linear algebra errors."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if isinstance(error, MemoryError) and not isinstance(error, WorkspaceError):
            raise WorkspaceError(
                f"The fit ran out of memory ({error}). Ask for fewer components."
            ) from error
        if kind is not None and kind.__name__.endswith("LinAlgError"):
            raise kind(
                f"A factorisation failed ({error}). Try svd_solver='full'."
            ) from error
