"""A LoRA adapter in peft's format is merged into its base's tensors as they are read."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opd_jax.errors import UserError, first_line
from opd_jax.models.tensors import Tensor

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<of_table>embedding_)?A(?P<end>\.weight|)")
# With any of these, an adapter is more than a product that is added to an unchanged weight.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "fan_in_fan_out",
)
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal"


def check(config: Mapping[str, Any], name: str) -> None:
    if config.get("peft_type") != "LORA":
        raise _refusal(name, f"the peft_type {config.get('peft_type')}")
    for key in _UNSUPPORTED:
        if config.get(key):
            raise _refusal(name, key)
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise _refusal(name, f"init_lora_weights={start}")
    try:
        _scale(config, "", 1)
        math.fsum((config.get("alpha_pattern") or {}).values())
    except (TypeError, AttributeError, re.error) as error:
        raise UserError(
            f"The adapter_config.json of {name} is not valid: {first_line(error)}. Make lora_alpha "
            "a number without quotes, and alpha_pattern a map from regular expressions to numbers."
        ) from error


def _refusal(name: str, feature: str) -> UserError:
    return UserError(
        f"The adapter {name} uses {feature}, which opd_jax does not support. Merge it with peft's "
        "merge_and_unload(), and give the folder that you save the result in."
    )


def merged(
    base: dict[str, Tensor],
    adapter: dict[str, Tensor],
    config: Mapping[str, Any],
    name: str,
    ours: Callable[[str], str],
) -> dict[str, Tensor]:
    """`ours` turns the name of a parameter in transformers into its key in `base`."""
    stored = {key.removeprefix(PREFIX): tensor for key, tensor in adapter.items()}
    # peft saves some modules whole.
    found = base | {
        ours(key.replace(".base_layer.", ".")): own
        for key, own in stored.items()
        if ".lora_" not in key
    }
    unread = {key for key in stored if ".lora_" in key}
    for match in filter(None, map(_FACTOR.fullmatch, stored)):
        module, other = match["module"], "{}.lora_{}B{}".format(*match.groups(""))
        key = ours(f"{module}.weight")
        weight, a, b = found.get(key), stored[match[0]], stored.get(other)
        way = -1 if match["of_table"] else 1
        if not (weight and b) or (b.shape[0], *a.shape[1:])[::way] != weight.shape:
            raise UserError(
                f"The adapter {name} does not fit its base at {module}. Correct "
                "base_model_name_or_path in its adapter_config.json, or merge it with peft."
            )
        reader = functools.partial(_read, weight, a, b, _scale(config, module, a.shape[0]), way)
        found[key] = dataclasses.replace(weight, dtype="F32", reader=reader)
        unread -= {match[0], other}
    if unread:
        raise _refusal(name, f"the tensor {min(unread)}")
    return found


def factors(
    adapter: dict[str, Tensor], config: Mapping[str, Any], name: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each module with its A and its scaled B, of an adapter that has nothing else."""
    for key, a in adapter.items():
        if key.endswith(".lora_A.weight"):
            module = key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
            b_OR = adapter[key.replace("lora_A", "lora_B")].read().astype(np.float32)
            yield module, a.read().astype(np.float32), _scale(config, module, a.shape[0]) * b_OR
        elif not key.endswith(".lora_B.weight"):
            raise UserError(
                f"The adapter {name} has {key}, so new adapters cannot be exported together with "
                "it. Set lora.rank=0, or merge it with peft's merge_and_unload() and give that."
            )


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config.get("lora_alpha", 8)) / rank ** (0.5 if config.get("use_rslora") else 1)


def _read(
    weight: Tensor, a: Tensor, b: Tensor, scale: float, way: int, index: tuple[slice, ...]
) -> np.ndarray:
    """With a `way` of -1, the weight is a table of embeddings, whose rows are the inputs."""
    outputs, inputs = index[::way]
    b_OR, a_RD = b.read((outputs,)), a.read((slice(None), inputs))
    change = b_OR.astype(np.float32) @ a_RD.astype(np.float32)
    return weight.read(index).astype(np.float32) + scale * (change if way > 0 else change.T)
