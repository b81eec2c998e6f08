"""One safetensors file with a checked header, written atomically."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from .._backends import Array, to_numpy

FORMAT = 1
_MALFORMED = json.JSONDecodeError, KeyError, TypeError, AttributeError
PathLike = str | os.PathLike[str]


def write(path: PathLike, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Replace `path` with a whole new file, or leave it as it was."""
    from safetensors.numpy import save

    # safetensors silently scrambles arrays that are not in C order.
    arrays = {name: np.array(to_numpy(x), order="C") for name, x in arrays.items()}
    header = json.loads(json.dumps({"format": FORMAT, **header}, allow_nan=False))
    content = save(
        arrays, {"anypca": json.dumps(header | {"sha256": _digest(header, arrays)})}
    )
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


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and arrays of a file that is whole and of a known format."""
    from safetensors import SafetensorError, safe_open

    name = os.fspath(path)
    Path(name).open("rb").close()  # Python's own error for a missing file or a folder
    try:
        with safe_open(name, "numpy") as file:
            text = (file.metadata() or {}).get("anypca")
            if text is None:
                raise ValueError("it is a safetensors file, but not one of anypca's")
            header = json.loads(text)
            if header["format"] > FORMAT:
                raise ValueError(
                    f"it has format {header['format']}, newer than the {FORMAT} that "
                    "this release reads. Upgrade anypca"
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if header.pop("sha256") != _digest(header, arrays):
            raise ValueError("its checksum does not match, so it has been altered")
    except (SafetensorError, *_MALFORMED) as error:
        raise ValueError(
            f"Cannot load {name}: it is truncated, damaged or not an anypca file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {name}: {error}.") from None
    return header, arrays


def _digest(header: dict[str, Any], arrays: dict[str, Array]) -> str:
    layout = {name: [x.dtype.name, list(x.shape)] for name, x in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).data)
    return digest.hexdigest()
