"""This writes a decoder as a Hugging Face folder, and its adapters as one that peft loads.

The small files are the source's own, changed only where training changed them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import hosts, sharding, storage
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import architecture, lora, weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.source import WEIGHTS, WEIGHTS_INDEX, ModelSource
from opd_jax.text import tokenizer
from opd_jax.text.tokenizer import Template

CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SHARD_BYTES = 4 * 2**30


def export(
    model: Decoder,
    folder: Path,
    *,
    source: ModelSource,
    template: Template,
    stop_ids: Sequence[int],
    dtype: str,
) -> None:
    """Fills the empty `folder`. `source` gives the configs and the tokenizer.

    Adapters are merged. Every host calls it, and host 0 writes.
    """
    tensors = _tensors(model, dtype)
    if hosts.index():
        for _ in tensors:  # Host 0 needs this host's shards.
            pass
        return
    _write_weights(tensors, _files(lora.base(model), dtype), folder)
    write_tokenizer(folder, source, template)
    _write_configs(
        folder, source, tied_head=model.architecture.tied_head, stop_ids=stop_ids, dtype=dtype
    )


def export_adapter(
    model: Decoder, folder: Path, *, settings: schema.Lora, source: ModelSource
) -> None:
    """Writes the adapters in float32. Every host calls it, and host 0 writes."""
    tensors = {
        f"base_model.model.{part}.weight": values
        for name, stacked in weights.by_name(lora.trainable(model)).items()
        for part, values in zip(
            weights.hugging_face_names(name, model.architecture.layers),
            _on_host(stacked, is_stacked=True),
            strict=True,
        )
    }
    if hosts.index():
        return
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name if source.commit else source.place,
        "revision": source.commit,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(set(settings.targets)),
        "bias": "none",
        "inference_mode": True,
    }
    storage.write_tensors(folder / _ADAPTER_WEIGHTS, tensors)
    _write_json(folder / ADAPTER_CONFIG, config)


def _tensors(model: Decoder, dtype: str) -> Iterator[np.ndarray]:
    adapters = lora.adapters(model)
    for name, weight in weights.by_name(lora.base(model)).items():
        parts = _on_host(weight, name.startswith("layers."))
        if name.endswith(".weight") and (adapter := adapters.get(name.removesuffix(".weight"))):
            parts = _merged(parts, adapter)
        names = weights.hugging_face_names(name, model.architecture.layers)
        for tensor, part in zip(names, parts, strict=True):
            if (size := max(part.max(), -part.min())) > float(jnp.finfo(dtype).max):
                raise UserError(
                    f"{tensor} holds {float(size):.3g}, which {dtype} cannot. "
                    "Export with --config.export.dtype=bfloat16."
                )
            yield np.ascontiguousarray(part, jnp.dtype(dtype))


def _merged(layers: Iterator[np.ndarray], adapter: lora.Adapted) -> Iterator[np.ndarray]:
    """Merges on the host, since the devices may have no room for the model in float32."""
    a, b = (_on_host(part[...], is_stacked=True) for part in (adapter.lora_A, adapter.lora_B))
    for weight_OD, a_RD, b_OR in zip(layers, a, b, strict=True):
        yield weight_OD.astype(np.float32) + adapter.scale * b_OR @ a_RD


def _on_host(weight: Any, is_stacked: bool) -> Iterator[np.ndarray]:
    """Yields each layer of a stacked weight, or the weight. Every host must read them all."""
    if weight.is_fully_addressable:
        yield from np.asarray(weight) if is_stacked else [np.asarray(weight)]
        return
    # A layer at a time: every device has to hold what is gathered.
    for layer in range(len(weight)) if is_stacked else [None]:
        yield hosts.interruptible(_gather, weight, layer)


def _gather(weight: Any, layer: int | None) -> np.ndarray:
    gather = jax.jit(_layer_of, out_shardings=sharding.replicated(weight.sharding.mesh))
    return np.asarray(gather(weight, layer))


def _layer_of(weight: jax.Array, layer: jax.Array | None) -> jax.Array:
    return weight if layer is None else weight[layer]


def _files(model: Decoder, dtype: str) -> list[dict[str, int]]:
    """Returns the names and sizes of each file's tensors, in the order of `_tensors`."""
    files: list[dict[str, int]] = [{}]
    for name, weight in weights.by_name(model).items():
        parts = weights.hugging_face_names(name, model.architecture.layers)
        size = weight.size // len(parts) * jnp.dtype(dtype).itemsize
        for part in parts:
            if files[-1] and size + sum(files[-1].values()) > SHARD_BYTES:
                files.append({})
            files[-1][part] = size
    return files


def _write_weights(
    tensors: Iterator[np.ndarray], files: list[dict[str, int]], folder: Path
) -> None:
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file_name = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        path = folder / (WEIGHTS if len(files) == 1 else file_name)
        storage.write_tensors(path, {name: next(tensors) for name in names})
        weight_map |= dict.fromkeys(names, file_name)
    if len(files) > 1:
        total_size = sum(sum(sizes.values()) for sizes in files)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        _write_json(folder / WEIGHTS_INDEX, index)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    storage.write_whole(path, json.dumps(content, indent=2) + "\n")


def write_tokenizer(folder: Path, source: ModelSource, template: tokenizer.Template) -> None:
    """Copies the tokenizer's files, and adds the student's `template` if it was borrowed.

    Saved by transformers, they would lose their rules, and older versions could not load them.
    """
    for name in set(source.small_files()) - {CONFIG, GENERATION, WEIGHTS_INDEX}:
        storage.write_whole(folder / name, (source.folder / name).read_bytes())
    if template and template != tokenizer.read_template(source.folder):
        for name, text in tokenizer.template_files(template).items():
            storage.write_whole(folder / name, text)
    config = source.read_json(tokenizer.CONFIG)
    if config.pop("auto_map", None) and (source.folder / tokenizer.TOKENIZER).is_file():
        # It names code that was not run and is not copied.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        _write_json(folder / tokenizer.CONFIG, config)


def _write_configs(
    folder: Path, source: ModelSource, *, tied_head: bool, stop_ids: Sequence[int], dtype: str
) -> None:
    config = with_head(source.read_json(CONFIG), tied_head)
    # transformers 4 reads the second spelling of the dtype, and only its own of the rope.
    config |= {"dtype": dtype, "torch_dtype": dtype} | _rope_in_both_spellings(config)
    config.pop("auto_map", None)  # It names code that is not copied.
    _write_json(folder / CONFIG, config)

    ids = ("bos_token_id", "eos_token_id", "pad_token_id")
    generation = source.read_json(GENERATION) or {key: config[key] for key in ids if key in config}
    if stop_ids and generation.get("eos_token_id") not in _spellings(stop_ids):
        # The student has learnt to stop as the teacher does, so those tokens must end a response.
        generation["eos_token_id"] = list(stop_ids)
        # With this mark, transformers may make the file again from config.json.
        generation.pop("_from_model_config", None)
    _write_json(folder / GENERATION, generation)


def with_head(config: dict[str, Any], tied_head: bool) -> dict[str, Any]:
    """Corrects a config that calls a head tied although the model has one of its own."""
    is_wrong = config.get("tie_word_embeddings") and not tied_head
    return config | {"tie_word_embeddings": False} if is_wrong else config


def _spellings(ids: Sequence[int]) -> list[Any]:
    return [list(ids), *ids] if len(ids) == 1 else [list(ids)]


def _rope_in_both_spellings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nothing for a config in the older spelling alone, which every version reads."""
    if not config.get("rope_parameters") and "rope_theta" not in (config.get("rope_scaling") or {}):
        return {}
    parameters = architecture.parse(config).rope_parameters
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    if scaling.get("factor", 1) is None:
        context = config["max_position_embeddings"]
        scaling["factor"] = context / scaling["original_max_position_embeddings"]
    return {
        "rope_parameters": parameters,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }
