"""One safetensors file with a checked header, written atomically."""

import errno
import hashlib
import io
import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._backends import Array, to_numpy

FORMAT = 7
_LONGEST_HEADER = 10**8  # safetensors' own limit
# A longer header, as millions of weights or labels make, goes into the tensor `_SPILLED`.
_LONGEST_TEXT, _SPILLED = _LONGEST_HEADER // 2, "header"
_OUR_START = b'{"__metadata__":{"anypca":'
_MALFORMED = json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError
File = str | os.PathLike[str] | IO[bytes]


def write(path: File, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Replace `path` with a whole new file, or leave it as it was."""
    from safetensors.numpy import save

    # safetensors silently scrambles arrays that are not in C order.
    arrays = {name: np.array(to_numpy(x), order="C") for name, x in arrays.items()}
    header = json.loads(json.dumps(header, allow_nan=False))
    text = json.dumps(header | {"sha256": _digest(header, arrays)})
    if len(json.dumps(text)) > _LONGEST_TEXT:  # safetensors quotes it once more
        arrays[_SPILLED] = np.frombuffer(text.encode(), "u1")
        text = json.dumps({"format": FORMAT})
    content = save(arrays, {"anypca": text})
    if not isinstance(path, str | os.PathLike):
        _write_all(path, content)
        return
    target = Path(path).resolve()  # write through a link, not over it
    draft = target.with_name(f".anypca-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: File) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and arrays of a file that is whole and of a known format."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    source: Any = path
    named = isinstance(path, str | os.PathLike)
    name = os.fspath(source) if named else getattr(path, "name", "the file")
    try:
        with Path(name).open("rb") if named else nullcontext(source) as file:
            # The header comes first, so that a large foreign file is never read.
            size = int.from_bytes(_read(file, 8), "little")
            text = _read(file, min(size, len(_OUR_START)))
            size = size if text == _OUR_START else min(size, _LONGEST_HEADER)
            layout = json.loads(text + _read(file, size - len(text)))
            if "anypca" not in layout.get("__metadata__", ()):
                raise ValueError("it is a safetensors file, but not one of anypca's")
            header = json.loads(layout.pop("__metadata__")["anypca"])
            check_format(header)
            # Older releases of safetensors wrote longer metadata than any of them reads.
            text = json.dumps(layout).encode()
            arrays = load(len(text).to_bytes(8, "little") + text + file.read())
        if _SPILLED in arrays:
            header = json.loads(arrays.pop(_SPILLED).tobytes())
        if header.pop("sha256") != _digest(header, arrays):
            raise ValueError("its checksum does not match, so it has been altered")
    except (SafetensorError, *_MALFORMED) as error:
        hint = (
            "" if named else " An open file is read from where it stands: see seek(0)."
        )
        raise ValueError(
            f"Cannot load {name}: it is truncated, damaged or not an anypca file "
            f"({error}).{hint}"
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {name}: {error}.") from None
    return header, arrays


def check_format(header: dict[str, Any]) -> None:
    if header["format"] > FORMAT:
        raise ValueError(
            f"it has format {header['format']}, newer than the {FORMAT} that this "
            "release reads. Upgrade anypca"
        )


def _write_all(file: IO[bytes], content: bytes) -> None:
    """Write all of `content`. An unbuffered file, pipe or socket may take only a part."""
    rest: Any = content
    while rest:
        count = file.write(rest)
        if count is None and not isinstance(file, io.RawIOBase):
            return  # a writer that reports no count has taken it all
        if not count:
            raise OSError(
                errno.EIO,
                f"The file took only {len(content) - len(rest):,} of {len(content):,} "
                "bytes. Save to a path, or to a file that blocks and has room",
            )
        rest = memoryview(rest)[count:]


def _read(file: IO[bytes], size: int) -> bytes:
    """Read `size` bytes, or to the end. An unbuffered file may return only a part."""
    content = bytearray()
    while len(content) < size and (
        part := file.read(min(size - len(content), _LONGEST_HEADER))
    ):
        content += part
    return bytes(content)


def _digest(header: dict[str, Any], arrays: dict[str, Array]) -> str:
    layout = {name: [x.dtype.name, list(x.shape)] for name, x in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).data)
    return digest.hexdigest()
