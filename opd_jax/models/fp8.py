"""An FP8 weight is multiplied by its scales as it is read, and is then an ordinary weight.

There is a scale for the whole tensor, for each output, or for each block.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opd_jax.errors import UserError
from opd_jax.models.tensors import FP8, Tensor

# Despite its name, `_scale_inv` is a factor too.
_SCALES = "_scale_inv", "_scale"
# These are for activations and the cache, which are not rounded here.
_UNUSED = ".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale"


def is_named_by(quantisation: Mapping[str, Any]) -> bool:
    """Takes a config's `quantization_config`."""
    if quantisation.get("quant_method") == "compressed-tensors":
        return quantisation.get("format") == "float-quantized"
    return quantisation.get("quant_method") in ("fp8", "fbgemm_fp8")


def dequantised(
    tensors: dict[str, Tensor], config: Mapping[str, Any], model: str
) -> dict[str, Tensor]:
    found, block = dict(tensors), _block(config.get("quantization_config") or {}, model)
    rounded = [name for name, tensor in tensors.items() if tensor.dtype in FP8]
    for name in rounded:
        weight = tensors[name]
        scale = next((found.pop(name + end) for end in _SCALES if name + end in found), None)
        if not scale or not (spans := _spans(weight.shape, scale.shape, block)):
            raise UserError(
                f"{model} has {name} in FP8, without scales that fit it. Download the model again, "
                "or choose the unquantised one."
            )
        reader = functools.partial(_read, weight, scale, spans)
        # It has three bits of mantissa, so 16 bits are ample for a frozen model.
        found[name] = dataclasses.replace(weight, dtype="BF16", reader=reader)
    return {name: own for name, own in found.items() if not (rounded and name.endswith(_UNUSED))}


def _block(quantisation: Mapping[str, Any], model: str) -> list[int]:
    groups = [
        group.get("weights") or {} for group in (quantisation.get("config_groups") or {}).values()
    ]
    named = [quantisation.get("weight_block_size"), *(own.get("block_structure") for own in groups)]
    block = next(filter(None, named), [128, 128])
    if not (isinstance(block, list) and all(type(size) is int and size > 0 for size in block)):
        raise UserError(
            f"The config.json of {model} gives {block!r} as the size of its FP8 blocks. Write two "
            "whole numbers there, such as [128, 128]."
        )
    return block


def _spans(shape: tuple[int, ...], scales: tuple[int, ...], block: list[int]) -> list[int]:
    """Returns how many values share a scale along each axis, or nothing if that is not known."""
    counts, blocks = (*scales, *[1] * (len(shape) - len(scales))), [*[1] * len(shape), *block]
    spans = [
        next((span for span in (size, 1, own) if -(-size // span) == count), 0)
        for size, count, own in zip(shape, counts, blocks[-len(shape) :], strict=False)
    ]
    return spans if len(counts) == len(shape) and all(spans) else []


def _read(weight: Tensor, scale: Tensor, spans: list[int], index: tuple[slice, ...]) -> np.ndarray:
    scales = scale.read().astype(np.float32)
    scales = scales.reshape(*scales.shape, *[1] * (len(spans) - scales.ndim))
    for axis, (own, span) in enumerate(zip(index, spans, strict=True)):
        scales = scales.take(np.arange(own.start, own.stop) // span, axis)
    return weight.read(index).astype(np.float32) * scales
