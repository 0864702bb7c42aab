"""This writes a decoder as a Hugging Face folder, and its adapters as one that peft loads.

The small files are the source's own, changed only where training changed them.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import hosts, sharding, storage
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import export_config, families, lora, peft, stored, weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.families.family import Family
from opd_jax.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    WEIGHTS,
    WEIGHTS_INDEX,
    ModelSource,
)
from opd_jax.text import tokenizer

SHARD_BYTES = 4 * 2**30


def export(
    model: Decoder,
    folder: Path,
    *,
    source: ModelSource,
    template: tokenizer.Template,
    stop_ids: Sequence[int],
    dtype: str,
) -> None:
    """Fills the empty `folder`. `source` gives the configs and the tokenizer.

    Adapters are merged. Every host calls it, and host 0 writes.
    """
    family = families.of(source.read_json(CONFIG))
    batches = [*_of_decoder(model, family, dtype)]
    if hosts.index():
        for _ in _values(batches):  # Host 0 needs this host's shards.
            pass
        return
    batches += [_Batch([name], x.nbytes, [x]) for name, x in stored.untouched(source).items()]
    _write_weights(batches, folder)
    write_tokenizer(folder, source, template)
    config = export_config.of(source.read_json(CONFIG), model.architecture.tied_head, dtype)
    _write_json(folder / CONFIG, config)
    write_stop_ids(folder, source, stop_ids)


def export_adapter(
    model: Decoder, folder: Path, *, settings: schema.Lora, source: ModelSource
) -> None:
    """Writes the adapters in float32. Every host calls it, and host 0 writes.

    peft misreads an adapter whose base is an adapter, so a student's own are joined to the new.
    """
    factors = {
        module: (a_RD, b_OR)
        for name, own in lora.adapters(model).items()
        for module, a_RD, b_OR in zip(
            weights.hugging_face_names(name, model.architecture),
            *(_on_host(part[...], is_stacked=True) for part in (own.lora_A, own.lora_B)),
            strict=True,
        )
    }
    if hosts.index():
        return
    family, scale = families.of(source.read_json(CONFIG)), settings.alpha / settings.rank
    # By their last names alone, peft would also adapt a vision tower or the experts.
    is_plain = not (family.untouched or model.architecture.experts or source.base)
    for module, a_RD, b_OR in stored.adapter_factors(source):
        own = factors.get(module, (a_RD[:0], b_OR[:, :0]))
        factors[module] = np.vstack([own[0], a_RD]), np.hstack([own[1], b_OR / scale])
    factors = {re.sub(r"^model\.(?=layers)", family.module, name): x for name, x in factors.items()}
    rank = max(len(a_RD) for a_RD, _ in factors.values())
    while source.base:
        source = source.base
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name if source.commit else source.place,
        "revision": source.commit,
        "r": rank,
        "lora_alpha": settings.alpha * (rank / settings.rank),
        "lora_dropout": 0.0,
        "target_modules": sorted(set(settings.targets) if is_plain else factors),
        "bias": "none",
        "inference_mode": True,
    }
    tensors = {}
    for module, (a_RD, b_OR) in factors.items():
        spare, name = (0, rank - len(a_RD)), f"{peft.PREFIX}{module}.lora_{{}}.weight"
        tensors[name.format("A")] = np.pad(a_RD, [spare, (0, 0)])
        tensors[name.format("B")] = np.pad(b_OR, [(0, 0), spare])
    storage.write_tensors(folder / ADAPTER_WEIGHTS, tensors)
    _write_json(folder / ADAPTER_CONFIG, config)


class _Batch(NamedTuple):
    """These tensors have one size, in bytes, and leave the devices only as they are needed."""

    names: list[str]
    size: int
    values: Iterable[np.ndarray]


def _values(batches: list[_Batch]) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(batch.values for batch in batches)


def _of_decoder(model: Decoder, family: Family, dtype: str) -> Iterator[_Batch]:
    """Gives the tensors the names and shapes that the family's own checkpoints have."""
    own, adapters = weights.by_name(lora.base(model)), lora.adapters(model)

    def layers(name: str) -> Iterator[np.ndarray]:
        parts = _on_host(own[name], weights.is_stacked(name))
        if name.endswith(".weight") and (adapter := adapters.get(name.removesuffix(".weight"))):
            parts = _merged(parts, adapter)
        for tensor, part in zip(
            weights.hugging_face_names(name, model.architecture), parts, strict=True
        ):
            if (size := max(part.max(), -part.min())) > float(jnp.finfo(dtype).max):
                raise UserError(
                    f"{tensor} holds {float(size):.3g}, which {dtype} cannot. "
                    "Export with --config.export.dtype=bfloat16."
                )
            yield np.ascontiguousarray(part, jnp.dtype(dtype))

    for name, weight in own.items():
        names = [
            family.head if part == stored.HEAD else family.body + part.removeprefix("model.")
            for part in weights.hugging_face_names(name, model.architecture)
        ]
        size, values = weight.size // len(names) * jnp.dtype(dtype).itemsize, layers(name)
        if ".experts." not in name:
            yield _Batch(names, size, values)
        elif not family.fuses_experts:
            count = weight.shape[1]
            apart = [x.replace(".experts.", f".experts.{n}.") for x in names for n in range(count)]
            yield _Batch(apart, size // count, itertools.chain.from_iterable(values))
        elif "down_proj" in name:
            yield _Batch([part.removesuffix(".weight") for part in names], size, values)
        elif "gate_proj" in name:
            both = zip(values, layers(name.replace("gate_proj", "up_proj")), strict=True)
            fused = [part.replace("gate_proj.weight", "gate_up_proj") for part in names]
            yield _Batch(fused, 2 * size, (np.concatenate(pair, 1) for pair in both))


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


def _write_weights(batches: list[_Batch], folder: Path) -> None:
    files: list[dict[str, int]] = [{}]
    for name, size in ((name, batch.size) for batch in batches for name in batch.names):
        if files[-1] and size + sum(files[-1].values()) > SHARD_BYTES:
            files.append({})
        files[-1][name] = size
    tensors = _values(batches)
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


def write_stop_ids(folder: Path, source: ModelSource, stop_ids: Sequence[int]) -> None:
    config = families.flattened(source.read_json(CONFIG))
    ids = ("bos_token_id", "eos_token_id", "pad_token_id")
    generation = source.read_json(GENERATION) or {key: config[key] for key in ids if key in config}
    if stop_ids and generation.get("eos_token_id") not in _spellings(stop_ids):
        # The student has learnt to stop as the teacher does, so those tokens must end a response.
        generation["eos_token_id"] = list(stop_ids)
        # With this mark, transformers may make the file again from config.json.
        generation.pop("_from_model_config", None)
    _write_json(folder / GENERATION, generation)


def _spellings(ids: Sequence[int]) -> list[Any]:
    return [list(ids), *ids] if len(ids) == 1 else [list(ids)]
