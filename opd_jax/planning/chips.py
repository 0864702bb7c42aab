"""A device has its maker's peak rates, which estimates and utilisation use, and its memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax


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


def bytes_per_device(devices: Sequence[jax.Device]) -> float:
    # Another host's devices have no statistics.
    here = [d for d in devices if getattr(d, "process_index", 0) == jax.process_index()]
    if limit := (here[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.is_file() and (text := container_limit.read_text().strip()).isdigit():
        host_bytes = min(host_bytes, int(text))
    return host_bytes / len(here)
