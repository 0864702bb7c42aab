"""Reads safetensors into a sharded decoder. Each device's slice is read on its own."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh

from opd_jax.errors import UserError, first_line
from opd_jax.models import weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.models.source import ModelSource

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        # Opened anew each time, so that the pages of what has been read are released.
        with safetensors.safe_open(self.file, framework="numpy") as file:
            return file.get_slice(self.name)[index]


def load(
    source: ModelSource,
    architecture: Architecture,
    mesh: Mesh,
    dtype: Any = jnp.float32,
    *,
    frozen: bool = False,
) -> Decoder:
    """Loads the weights as `dtype`. A frozen model stays in its stored dtype if that is smaller."""
    tensors = _list_tensors(source)
    model = weights.abstract(architecture, mesh)
    _check_tensors(source.name, tensors, model)

    def load_weight(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
        parts = [tensors[part] for part in weights.hugging_face_names(name, architecture.layers)]
        stored = functools.reduce(jnp.promote_types, [_DTYPES[part.dtype] for part in parts])
        smaller = jnp.dtype(stored).itemsize < jnp.dtype(dtype).itemsize
        kept = stored if frozen and smaller else dtype

        def read_shard(index: Any) -> np.ndarray:
            if name.startswith("layers."):
                return np.stack([part.read(index[1:]).astype(kept) for part in parts])
            return parts[0].read(index).astype(kept)

        return jax.make_array_from_callback(weight.shape, weight.sharding, read_shard)

    return weights.map_named(load_weight, model)


def _list_tensors(source: ModelSource) -> dict[str, _Tensor]:
    tensors = {}
    for path in source.weight_files():
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    tensors[name] = _Tensor(path, name, tuple(view.get_shape()), view.get_dtype())
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(
                f"{path} is damaged or incomplete: {first_line(error)}. Download or save it again."
            ) from error
    return tensors


def _check_tensors(model_name: str, tensors: dict[str, _Tensor], model: Decoder) -> None:
    def mismatch(detail: str) -> UserError:
        return UserError(
            f"The weights of {model_name} do not match its config.json: {detail}. "
            "Use the config.json that was saved with them."
        )

    for tensor in tensors.values():
        if tensor.dtype not in _DTYPES:
            raise UserError(
                f"{model_name} has quantised weights ({tensor.name} is {tensor.dtype}), which "
                "opd_jax does not support. Choose the unquantised model."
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
        if name == "lm_head.weight":
            if not np.array_equal(
                tensors[name].read(), tensors["model.embed_tokens.weight"].read()
            ):
                raise mismatch(
                    "tie_word_embeddings is set, but lm_head.weight is a head of its own"
                )
        elif not name.endswith("rotary_emb.inv_freq"):  # Old files store this derived table.
            raise mismatch(f"{name} has no place in the model")
