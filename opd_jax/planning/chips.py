"""The makers' figures for the accelerators that estimates and utilisation know."""

from typing import NamedTuple


class Chip(NamedTuple):
    # Dense bfloat16.
    flops: float
    memory_bytes_per_second: float


# By JAX's `device_kind`.
KNOWN = {
    "TPU v4": Chip(275e12, 1200e9),
    "TPU v5 lite": Chip(197e12, 819e9),
    "TPU v5e": Chip(197e12, 819e9),
    "TPU v5": Chip(459e12, 2765e9),
    "TPU v5p": Chip(459e12, 2765e9),
    "TPU v6 lite": Chip(918e12, 1638e9),
    "TPU v6e": Chip(918e12, 1638e9),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 1555e9),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 2039e9),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 3350e9),
    "NVIDIA H200": Chip(989e12, 4800e9),
}
