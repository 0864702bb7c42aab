"""The tensors of a safetensors file, on a disk or in a bucket, each readable in parts."""

import dataclasses
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from opd_jax import storage
from opd_jax.errors import UserError, first_line

_STORED = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# The format's own limit.
_LONGEST_HEADER = 100_000_000


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    # In a bucket: where its bytes start.
    offset: int | None = None

    def read(self, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        if self.offset is None:
            # Opened anew each time, so that the pages of what has been read are released.
            with safetensors.safe_open(self.file, framework="numpy") as file:
                return file.get_slice(self.name)[index]
        dtype, (first, last, _) = np.dtype(_STORED[self.dtype]), index[0].indices(self.shape[0])
        row = dtype.itemsize * math.prod(self.shape[1:])
        content = storage.read_range(self.file, self.offset + first * row, self.offset + last * row)
        rows = np.frombuffer(content, dtype).reshape(last - first, *self.shape[1:])
        return rows[(slice(None), *index[1:])]


def list_tensors(path: Path) -> list[Tensor]:
    if storage.is_remote(path):
        return _list_remote(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            return [Tensor(path, n, tuple(v.get_shape()), v.get_dtype()) for n, v in views.items()]
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, first_line(error)) from error


def _list_remote(path: Path) -> list[Tensor]:
    """The library opens only local files. A file is 8 bytes of length, a JSON header, and data."""
    size = storage.size(path)
    start = 8 + int.from_bytes(storage.read_range(path, 0, 8) if size else b"", "little")
    if start > min(size, _LONGEST_HEADER):
        raise _damaged(path, "its header is cut short")
    text = storage.read_range(path, 8, start)
    try:
        header = {name: own for name, own in json.loads(text).items() if name != "__metadata__"}
        end = start + max((own["data_offsets"][1] for own in header.values()), default=0)
        tensors = [
            Tensor(path, name, tuple(own["shape"]), own["dtype"], start + own["data_offsets"][0])
            for name, own in header.items()
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path, f"its header is not valid ({first_line(error)})") from error
    if end != size:
        raise _damaged(path, f"it has {size} bytes, not {end}")
    return tensors


def _damaged(path: Path, detail: str) -> UserError:
    return UserError(f"{path} is damaged or incomplete: {detail}. Download or save it again.")
