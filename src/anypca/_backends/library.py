"""What depends only on an array's library, and not on its device."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np


class _Exchangeable(Protocol):
    def __dlpack_device__(self) -> Any: ...


Array: TypeAlias = Any
# For users' type checkers: a result has the same array class as the input, but the dtype of
# a NumPy array may change.
ArrayT = TypeVar("ArrayT", bound=_Exchangeable)
NDArray: TypeAlias = np.ndarray[Any, Any]
# Takes the highest order of derivative that is needed, some constants, and some inputs.
Rule: TypeAlias = Callable[[int, list[Array], list[Array]], list[Array]]


class Library:
    """These serve any Array API library. Each needs only the class, and no device."""

    @staticmethod
    def owns(x: object) -> bool:
        return True

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        """Return the device of `x`, and a key that is equal for equal devices."""
        device = compat.device(x)
        return device, device if device.__hash__ else str(device)

    @staticmethod
    def namespace(x: Array) -> Any:
        return compat.array_namespace(x)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        """Return `x` on the host, in its own type where NumPy has it."""
        return np.from_dlpack(x, device="cpu")

    @staticmethod
    def picklable(x: Array) -> Any:
        """Return something that unpickles as `x`."""
        return x

    @staticmethod
    def is_sparse(x: Array) -> bool:
        return False

    @staticmethod
    def is_traced(x: Array) -> bool:
        """Say whether `x` is a tracer: a placeholder whose values cannot be read."""
        return False

    @staticmethod
    def tracks_gradient(x: Array) -> bool:
        return False

    @staticmethod
    def may_have_derivative(x: Array) -> bool:
        """Say whether `x` tracks a gradient, or is a tracer that may come to."""
        return False

    @staticmethod
    def with_derivatives(
        rule: Rule, values: list[Array], constants: list[Array], inputs: list[Array]
    ) -> list[Array]:
        """Return `values`, with the derivatives that the rule's results have in `inputs`.

        A library runs the rule only once a derivative is asked for, if it can.
        """
        return values

    @staticmethod
    def detach(x: Array) -> Array:
        return x

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        """Return `z @ matrix + bias`; a mutable library may write it to `out`."""
        return z @ matrix if bias is None else z @ matrix + bias
