"""Where a stream's rows came from, so that no merge counts a row twice.

A stream draws a random number when it gets its first rows. Every copy, pickle, file and
merge of it inherits that number. So two streams have rows in common exactly if they have a
number in common, and separate streams of equal rows do not.
"""

import hashlib
import os
from typing import TypeAlias

from ..._backends import HOST, Array, NDArray

np = HOST.xp
Origins: TypeAlias = NDArray  # sorted, and of type `_NUMBER`
_NUMBER = np.dtype("<u8")

NONE: Origins = np.empty(0, _NUMBER)


def new() -> Origins:
    return from_bytes(os.urandom(_NUMBER.itemsize))


def from_bytes(content: bytes) -> Origins:
    numbers: Origins = np.unique(np.frombuffer(content, _NUMBER))
    return numbers


def of_fit(group: Origins, number: int) -> Origins:
    """Return the origins of the fit that has this number in a stack."""
    own: Origins = np.sort(group + np.array(number, _NUMBER))
    return own


def union(a: Origins, b: Origins) -> Origins:
    """Return the origins of two sets of rows, or raise if they have any in common."""
    # This sort merges two sorted runs in one sweep.
    both: Origins = np.sort(np.concatenate([a, b]), kind="stable")
    if (both[1:] == both[:-1]).any():
        raise ValueError(
            "The streams have rows in common, which would count twice: both come from "
            "one copy or checkpoint, or from an earlier merge or all_reduce. Continue only "
            "one stream from those rows, and start the others empty."
        )
    return both


def fingerprint(origin: Array, variances: Array, weight: float, n_rows: int) -> bytes:
    """Return a hash of some moments that is equal only if their rows are."""
    content = [HOST.asarray(x).tobytes() for x in (origin, variances)]
    return hashlib.sha256(b"".join(content) + repr((weight, n_rows)).encode()).digest()
