"""This reads safetensors into a sharded decoder. Each device's slice is read on its own."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from opd_jax import hosts, sharding
from opd_jax.errors import UserError
from opd_jax.models import int8_weights, stored, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.models.source import ModelSource
from opd_jax.models.tensors import FLOATS, Tensor

_REQUESTS_AT_ONCE = 16


def as_stored(source: ModelSource, architecture: Architecture) -> Architecture:
    """Returns the architecture that `load` gives. It may have to fetch the weights to tell."""
    return _open(source, architecture)[1] if architecture.tied_head else architecture


def _open(source: ModelSource, declared: Architecture) -> tuple[dict[str, Tensor], Architecture]:
    tensors, _, tied_head = stored.open_tensors(source, declared.tied_head)
    return tensors, dataclasses.replace(declared, tied_head=tied_head)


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
        parts = [tensors[part] for part in weights.hugging_face_names(name, architecture)]
        own = functools.reduce(jnp.promote_types, [FLOATS[part.dtype] for part in parts])
        kept = own if frozen and jnp.dtype(own).itemsize < jnp.dtype(dtype).itemsize else dtype

        def read_shard(index: Any) -> np.ndarray:
            if not stacked:
                return parts[0].read(index).astype(kept)
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE if remote else 1) as pool:
                return np.stack(list(pool.map(lambda p: p.read(index[1:]).astype(kept), parts)))

        stacked, remote = weights.is_stacked(name), parts[0].is_ranged
        if not remote and not mesh.is_multi_process:
            return jax.make_array_from_callback(weight.shape, weight.sharding, read_shard)
        # A shard of columns is spread over the whole file. So each device reads a band of rows,
        # which is one range of bytes, and the devices then trade the pieces.
        place = _by_rows(weight, mesh, axis=int(stacked))
        bands = jax.make_array_from_callback(weight.shape, place, read_shard)
        trade = jax.jit(_unchanged, out_shardings=weight.sharding)
        return hosts.interruptible(lambda: trade(bands).block_until_ready())

    def load_weight(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
        if fault := weights.unsound_tensor(name, array := read_weight(name, weight), architecture):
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
        part: weight.shape[1:] if weights.is_stacked(name) else weight.shape
        for name, weight in weights.by_name(model).items()
        for part in weights.hugging_face_names(name, model.architecture)
    }
    for name, shape in expected.items():
        if name not in tensors:
            raise mismatch(f"{name} is missing")
        if tensors[name].shape != shape:
            raise mismatch(f"{name} has the shape {tensors[name].shape}, not {shape}")
    for name in sorted(tensors.keys() - expected.keys()):
        if not name.endswith("rotary_emb.inv_freq"):  # Old files store this derived table.
            raise mismatch(f"{name} has no place in the model")
