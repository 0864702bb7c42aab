"""This reads safetensors into a sharded decoder. Each device's slice is read on its own."""

import dataclasses
import functools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh, NamedSharding

from opd_jax import hosts, sharding, storage
from opd_jax.errors import UserError, first_line
from opd_jax.models import int8_weights, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.models.source import ModelSource

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_REQUESTS_AT_ONCE = 16
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_AT_ONCE = 2**14
_STORED = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# The format's own limit.
_LONGEST_HEADER = 100_000_000


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        # Opened anew each time, so that the pages of what has been read are released.
        with safetensors.safe_open(self.file, framework="numpy") as file:
            return file.get_slice(self.name)[index]


@dataclasses.dataclass(frozen=True)
class _RangedTensor(Tensor):
    """This is read by ranges of bytes, from a file that the library cannot open."""

    offset: int

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        dtype, (first, last, _) = np.dtype(_STORED[self.dtype]), index[0].indices(self.shape[0])
        row = dtype.itemsize * math.prod(self.shape[1:])
        content = storage.read_range(self.file, self.offset + first * row, self.offset + last * row)
        rows = np.frombuffer(content, dtype).reshape(last - first, *self.shape[1:])
        return rows[(slice(None), *index[1:])]


def _list_tensors(path: Path) -> list[Tensor]:
    if not storage.on_disk(path):
        return _list_by_header(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            return [Tensor(path, n, tuple(v.get_shape()), v.get_dtype()) for n, v in views.items()]
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, first_line(error)) from error


def _list_by_header(path: Path) -> list[Tensor]:
    """The library opens only local files. A file is 8 bytes of length, a JSON header, and data."""
    size = storage.size(path)
    start = 8 + int.from_bytes(storage.read_range(path, 0, 8) if size else b"", "little")
    if start > min(size, _LONGEST_HEADER):
        raise _damaged(path, "its header is cut short")
    text = storage.read_range(path, 8, start)
    try:
        header = {name: own for name, own in json.loads(text).items() if name != "__metadata__"}
        end = start + max((own["data_offsets"][1] for own in header.values()), default=0)
        tensors: list[Tensor] = [
            _RangedTensor(
                path, name, tuple(own["shape"]), own["dtype"], start + own["data_offsets"][0]
            )
            for name, own in header.items()
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path, f"its header is not valid ({first_line(error)})") from error
    if end != size:
        raise _damaged(path, f"it has {size} bytes, not {end}")
    return tensors


def _damaged(path: Path, detail: str) -> UserError:
    return UserError(f"{path} is damaged or incomplete: {detail}. Download or save it again.")


def as_stored(source: ModelSource, architecture: Architecture) -> Architecture:
    """Returns the architecture that `load` gives. It may have to fetch the weights to tell."""
    return _open(source, architecture)[1] if architecture.tied_head else architecture


def _open(source: ModelSource, declared: Architecture) -> tuple[dict[str, Tensor], Architecture]:
    """Lists the tensors, and settles a head that the config calls tied as transformers does.

    Its table may be stored under either name. If both are there and differ, it is not tied.
    """
    tensors = {t.name: t for path in source.weight_files() for t in _list_tensors(path)}
    for tensor in tensors.values():
        if tensor.dtype not in _DTYPES:
            raise UserError(
                f"{source.name} has quantised weights ({tensor.name} is {tensor.dtype}), which "
                "opd_jax does not support. Choose the unquantised model."
            )
    if declared.tied_head and _HEAD in tensors:
        if _EMBEDDING in tensors and not _are_equal(tensors[_EMBEDDING], tensors[_HEAD]):
            return tensors, dataclasses.replace(declared, tied_head=False)
        tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))
    return tensors, declared


def _are_equal(first: Tensor, second: Tensor) -> bool:
    rows = first.shape[0]
    bands = [(slice(i, min(i + _ROWS_AT_ONCE, rows)),) for i in range(0, rows, _ROWS_AT_ONCE)]
    return first.shape == second.shape and all(
        np.array_equal(first.read(band), second.read(band)) for band in bands
    )


def load(
    source: ModelSource,
    architecture: Architecture,
    mesh: Mesh,
    dtype: Any = jnp.float32,
    *,
    frozen: bool = False,
    int8: bool = False,
) -> Decoder:
    """Loads the weights as `dtype`. A frozen model stays in its stored dtype if that is smaller."""
    tensors, architecture = _open(source, architecture)
    model = weights.abstract(architecture, mesh)
    _check_tensors(source.name, tensors, model)

    def read_weight(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
        parts = [tensors[part] for part in weights.hugging_face_names(name, architecture.layers)]
        stored = functools.reduce(jnp.promote_types, [_DTYPES[part.dtype] for part in parts])
        smaller = jnp.dtype(stored).itemsize < jnp.dtype(dtype).itemsize
        kept = stored if frozen and smaller else dtype

        def read_shard(index: Any) -> np.ndarray:
            if not stacked:
                return parts[0].read(index).astype(kept)
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE if remote else 1) as pool:
                return np.stack(list(pool.map(lambda p: p.read(index[1:]).astype(kept), parts)))

        stacked, remote = name.startswith("layers."), isinstance(parts[0], _RangedTensor)
        if not remote and not mesh.is_multi_process:
            return jax.make_array_from_callback(weight.shape, weight.sharding, read_shard)
        # A shard of columns is spread over the whole file. So each device reads a band of rows,
        # which is one range of bytes, and the devices then trade the pieces.
        place = _by_rows(weight, mesh, axis=int(stacked))
        bands = jax.make_array_from_callback(weight.shape, place, read_shard)
        trade = jax.jit(_unchanged, out_shardings=weight.sharding)
        return hosts.interruptible(lambda: trade(bands).block_until_ready())

    def load_weight(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
        if fault := weights.unsound_tensor(name, array := read_weight(name, weight)):
            raise UserError(
                f"The weights of {source.name} are broken: {fault}. Download or save the model "
                "again. If it comes from a run that diverged, use an earlier checkpoint."
            )
        return array

    if int8:
        return int8_weights.quantised(model, load_weight)
    return weights.map_named(load_weight, model)


def _by_rows(weight: jax.ShapeDtypeStruct, mesh: Mesh, axis: int) -> NamedSharding:
    """Splits the rows of each stored tensor over as many devices as divide them."""
    axes = (*[None] * axis, "all")
    return NamedSharding(
        mesh, sharding.partition(mesh, weight.shape, axes, {"all": tuple(mesh.axis_names)})
    )


def _unchanged(array: jax.Array) -> jax.Array:
    return array


def _check_tensors(model_name: str, tensors: dict[str, Tensor], model: Decoder) -> None:
    def mismatch(detail: str) -> UserError:
        return UserError(
            f"The weights of {model_name} do not match its config.json: {detail}. "
            "Use the config.json that was saved with them."
        )

    expected = {
        part: weight.shape[1:] if name.startswith("layers.") else weight.shape
        for name, weight in weights.by_name(model).items()
        for part in weights.hugging_face_names(name, model.architecture.layers)
    }
    for name, shape in expected.items():
        if name not in tensors:
            raise mismatch(f"{name} is missing")
        if tensors[name].shape != shape:
            raise mismatch(f"{name} has the shape {tensors[name].shape}, not {shape}")
    for name in sorted(tensors.keys() - expected.keys()):
        if not name.endswith("rotary_emb.inv_freq"):  # Old files store this derived table.
            raise mismatch(f"{name} has no place in the model")
