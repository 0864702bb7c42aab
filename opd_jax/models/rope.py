"""Rotary position embeddings: plain, linear, Llama 3's scaling, and YaRN."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TYPES = ("default", "linear", "llama3", "yarn")
# Cosines and sines, [B, T, 1, half of the channels that turn].
Angles = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    def angles(self, positions_BT: jax.Array) -> Angles:
        angles = positions_BT[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        return jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude


def rotate(vectors_BTNH: jax.Array, angles: Angles | None, scale: float = 1.0) -> jax.Array:
    """Turns the first channels, and scales all of them, in float32 so as to round only once."""
    parts, turning = [], 2 * angles[0].shape[-1] if angles else 0
    if angles:
        cos, sin = (x * scale for x in angles)
        first, second = jnp.split(vectors_BTNH[..., :turning], 2, axis=-1)
        parts += [first * cos - second * sin, second * cos + first * sin]
    if turning < vectors_BTNH.shape[-1]:
        parts.append(vectors_BTNH[..., turning:].astype(jnp.float32) * scale)
    return jnp.concatenate(parts, axis=-1).astype(vectors_BTNH.dtype)


def from_parameters(parameters: Mapping[str, Any], head_width: int, context: int) -> Rope:
    """Reads the `rope_parameters` of a Hugging Face config."""
    frequencies = parameters["rope_theta"] ** -(np.arange(0, head_width, 2) / head_width)
    if parameters["rope_type"] in ("default", "linear"):
        slowing = parameters["factor"] if parameters["rope_type"] == "linear" else 1
        return Rope(tuple((frequencies / slowing).tolist()))

    trained_context = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or context / trained_context
    # Both scalings slow the low frequencies by `factor`, keep the high ones, and blend between.
    if parameters["rope_type"] == "llama3":
        turns = trained_context * frequencies / (2 * math.pi)
        band = parameters["low_freq_factor"], parameters["high_freq_factor"]
        slowed_share, amplitude = np.interp(turns, band, (1, 0)), 1.0
    else:
        band = _yarn_band(parameters, head_width)
        slowed_share = np.interp(np.arange(len(frequencies)), band, (0, 1))
        amplitude = _yarn_amplitude(parameters, factor)
    scaled = frequencies * (1 - slowed_share + slowed_share / factor)
    return Rope(tuple(scaled.tolist()), amplitude)


def _yarn_band(parameters: Mapping[str, Any], head_width: int) -> tuple[float, float]:
    """The indices of the frequencies that turn `beta_fast` and `beta_slow` times in a context."""

    def index(turns: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / turns
        return head_width / 2 * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    start, end = index(parameters.get("beta_fast") or 32), index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start = max(start, 0)
    return start, max(min(end, head_width - 1), start + 1e-3)


def _yarn_amplitude(parameters: Mapping[str, Any], factor: float) -> float:
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
