"""This gives stored tensors the names and shapes of the decoder's, however they were saved.

The decoder's are those of a text model in transformers, with a layer's experts stacked in three
tensors.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opd_jax.errors import UserError
from opd_jax.models import families, fp8, peft, tensors
from opd_jax.models.source import ADAPTER_CONFIG, CONFIG, ModelSource
from opd_jax.models.tensors import Tensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# With this file, a copy of a model's small files is enough to export it.
UNTOUCHED = "untouched.safetensors"
_WRAPPED = re.compile(r"^(model\.language_model|language_model\.model)\.")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+\.weight)")
_ROWS_AT_ONCE = 2**14


class Checkpoint(NamedTuple):
    of_decoder: dict[str, Tensor]
    untouched: dict[str, Tensor]
    tied_head: bool


def open_tensors(source: ModelSource, tied_head: bool) -> Checkpoint:
    """Settles a head that the config calls tied as transformers does.

    Its table may be stored under either name. If both are there and differ, it is not tied.
    """
    found, prefixes = _listed(source, tied_head), families.of(source.read_json(CONFIG)).untouched
    others = {name: found.pop(name) for name in [*found] if name.startswith(prefixes)}
    for name, tensor in found.items():
        if tensor.dtype not in tensors.FLOATS:
            raise UserError(
                f"{source.name} has quantised weights ({name} is {tensor.dtype}), which "
                "opd_jax does not support. Choose the unquantised model, or one in FP8."
            )
    if tied_head and HEAD in found and (tied_head := _are_equal(found[EMBEDDING], found[HEAD])):
        del found[HEAD]
    return Checkpoint(_with_stacked_experts(found), others, tied_head)


def untouched(source: ModelSource) -> dict[str, np.ndarray]:
    """Returns the tensors that are no part of the decoder, such as a vision tower's."""
    if not families.of(source.read_json(CONFIG)).untouched:
        return {}
    copy = source.folder / UNTOUCHED
    found = tensors.of_file(copy) if copy.exists() else open_tensors(source, False).untouched
    return {
        name: tensor.read().astype(tensors.STORED[tensor.dtype]) for name, tensor in found.items()
    }


def adapter_factors(source: ModelSource) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each module, with A and the scaled B, of all the adapters that make up a model."""
    if source.base:
        own = tensors.of_file(*source.weight_files())
        for module, a, b in peft.factors(own, source.read_json(ADAPTER_CONFIG), source.name):
            yield _ours(module), a, b
        yield from adapter_factors(source.base)


def _listed(source: ModelSource, tied_head: bool) -> dict[str, Tensor]:
    own = {name: x for path in source.weight_files() for name, x in tensors.of_file(path).items()}
    if source.base:
        base = _listed(source.base, tied_head)
        # A tower's tensors are stored under one of several spellings.
        towers = {_tower_key(name): name for name in base if "vis" in name or "projector" in name}
        config = source.read_json(ADAPTER_CONFIG)
        return peft.merged(
            base, own, config, source.name, lambda name: towers.get(_tower_key(name), _ours(name))
        )
    own = fp8.dequantised(own, source.read_json(CONFIG), source.name)
    found = {_ours(name): tensor for name, tensor in own.items()}
    if tied_head and (table := found.get(EMBEDDING) or found.get(HEAD)):
        return {EMBEDDING: table, HEAD: table} | found
    return found


def _ours(name: str) -> str:
    return _WRAPPED.sub("model.", name).removeprefix("language_model.")


def _tower_key(name: str) -> str:
    return name.removeprefix("model.").replace("vision_model.", "")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    bands = [(slice(i, i + _ROWS_AT_ONCE),) for i in range(0, first.shape[0], _ROWS_AT_ONCE)]
    return first is second or (
        first.shape == second.shape
        and all(np.array_equal(first.read(band), second.read(band)) for band in bands)
    )


def _with_stacked_experts(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """What is not a whole set of experts keeps its name, and is then refused by it."""
    found, apart = {}, dict[str, dict[int, str]]()
    for name, tensor in stored.items():
        if match := _ONE_EXPERT.fullmatch(name):
            apart.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = name
        if name.endswith(".experts.gate_up_proj") and len(tensor.shape) == 3:
            for place, part in enumerate(("gate_proj.weight", "up_proj.weight")):
                found[name.replace("gate_up_proj", part)] = _half(tensor, place)
        else:
            found[name + ".weight" * name.endswith(".experts.down_proj")] = tensor
    for name, parts in apart.items():
        if max(parts) < len(parts) and len({stored[own].shape for own in parts.values()}) == 1:
            own = [found.pop(parts[number]) for number in range(len(parts))]
            reader = functools.partial(_read_stacked, own)
            found[name] = dataclasses.replace(
                own[0], shape=(len(own), *own[0].shape), reader=reader
            )
    return found


def _half(fused: Tensor, place: int) -> Tensor:
    experts, width = fused.shape[0], fused.shape[1] // 2

    def read(index: tuple[slice, ...]) -> np.ndarray:
        outputs = slice(place * width + index[1].start, place * width + index[1].stop)
        return fused.read((index[0], outputs, index[2]))

    return dataclasses.replace(fused, shape=(experts, width, fused.shape[2]), reader=read)


def _read_stacked(parts: Sequence[Tensor], index: tuple[slice, ...]) -> np.ndarray:
    return np.stack([part.read(index[1:]) for part in parts[index[0]]])
