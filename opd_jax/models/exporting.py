"""Writes a decoder as a Hugging Face folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from opd_jax.models import weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.source import WEIGHTS, WEIGHTS_INDEX, ModelSource

SHARD_BYTES = 4 * 2**30


def export(
    model: Decoder,
    folder: Path,
    *,
    source: ModelSource,
    tokenizer: Any,
    stop_ids: Sequence[int],
    dtype: str,
) -> None:
    """Replaces `folder` once the new export is complete. `source` gives the configs."""
    draft, replaced = (folder.with_name(f"{folder.name}.{tag}") for tag in ("draft", "replaced"))
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)

    _write_weights(model, draft, dtype)
    tokenizer.save_pretrained(draft)
    config = source.read_json("config.json") | {"dtype": dtype, "torch_dtype": dtype}
    config.pop("auto_map", None)  # It names code that is not copied.
    _write_json(draft / "config.json", config)
    generation = source.read_json("generation_config.json")
    generation.pop("_from_model_config", None)
    if stop_ids:
        # The student has learnt to stop as the teacher does, so those tokens must end a response.
        generation["eos_token_id"] = list(stop_ids)
    _write_json(draft / "generation_config.json", generation)

    if folder.exists():
        for path in folder.iterdir():  # What users added, such as a model card, stays.
            if not path.match("model*.safetensors*") and not (draft / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)
        folder.rename(replaced)
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _tensors(model: Decoder, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, weight in weights.by_name(model).items():
        host = np.ascontiguousarray(weight, jnp.dtype(dtype))
        parts = host if name.startswith("layers.") else [host]
        names = weights.hugging_face_names(name, model.architecture.layers)
        yield from zip(names, parts, strict=True)


def _shards(model: Decoder, dtype: str) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in _tensors(model, dtype):
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard


def _write_weights(model: Decoder, folder: Path, dtype: str) -> None:
    contents, total_size = [], 0
    for number, shard in enumerate(_shards(model, dtype), 1):
        safetensors.numpy.save_file(shard, folder / str(number), metadata={"format": "pt"})
        contents.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if len(contents) == 1:
        (folder / "1").rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents, 1):
        file_name = f"model-{number:05d}-of-{len(contents):05d}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / WEIGHTS_INDEX, index)
