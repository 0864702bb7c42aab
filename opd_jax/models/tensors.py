"""This lists the tensors of safetensors files, and reads any slice of one on demand."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from opd_jax import storage
from opd_jax.errors import UserError, first_line

FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
FP8: dict[str, Any] = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
STORED = FLOATS | FP8 | {"I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": np.bool_}
# The format's own limit.
_LONGEST_HEADER = 100_000_000


@dataclasses.dataclass(frozen=True)
class Tensor:
    """It is stored as it is, or computed from others that are."""

    shape: tuple[int, ...]
    # As safetensors spells it.
    dtype: str
    # It takes a slice for every axis, each with its start and its stop.
    reader: Callable[[tuple[slice, ...]], np.ndarray]
    # Whether any slice costs the whole of its rows.
    is_ranged: bool

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        whole = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        return self.reader(
            tuple(slice(*own.indices(n)[:2]) for own, n in zip(whole, self.shape, strict=True))
        )


def of_file(path: Path) -> dict[str, Tensor]:
    """Reads the header itself: a file is 8 bytes of length, a JSON header, and data.

    The library opens only local files, gives NumPy no FP8, and parses the header at each opening.
    """
    size = storage.size(path)
    start = 8 + int.from_bytes(storage.read_range(path, 0, 8) if size else b"", "little")
    if start > min(size, _LONGEST_HEADER):
        raise _damaged(path, "its header is cut short")
    text, is_ranged = storage.read_range(path, 8, start), not storage.on_disk(path)

    def listed(own: dict[str, Any]) -> Tensor:
        shape, dtype, (first, end) = tuple(own["shape"]), own["dtype"], own["data_offsets"]
        if dtype in STORED and end - first != math.prod(shape) * np.dtype(STORED[dtype]).itemsize:
            raise ValueError(f"{end - first} bytes for the shape {shape}")
        reader = functools.partial(
            _read_rows if is_ranged else _read_mapped, path, start + first, shape, dtype
        )
        return Tensor(shape, dtype, reader, is_ranged)

    try:
        header = {name: own for name, own in json.loads(text).items() if name != "__metadata__"}
        end = start + max((own["data_offsets"][1] for own in header.values()), default=0)
        tensors = {name: listed(own) for name, own in header.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path, f"its header is not valid ({first_line(error)})") from error
    if end != size:
        raise _damaged(path, f"it has {size} bytes, not {end}")
    return tensors


def _read_mapped(
    path: Path, offset: int, shape: tuple[int, ...], stored: str, index: tuple[slice, ...]
) -> np.ndarray:
    # Mapped anew each time, so that the pages of what has been read are released.
    return np.array(np.memmap(path, STORED[stored], "r", offset, shape or 1).reshape(shape)[index])


def _read_rows(
    path: Path, offset: int, shape: tuple[int, ...], stored: str, index: tuple[slice, ...]
) -> np.ndarray:
    dtype, rows = np.dtype(STORED[stored]), index[0] if index else slice(0, 1)
    row = dtype.itemsize * math.prod(shape[1:])
    content = storage.read_range(path, offset + rows.start * row, offset + rows.stop * row)
    values = np.frombuffer(content, dtype).reshape(-1, *shape[1:])
    return values[(slice(None), *index[1:])] if index else values.reshape(())


def _damaged(path: Path, detail: str) -> UserError:
    return UserError(f"{path} is damaged or incomplete: {detail}. Download or save it again.")
