"""XLA's GPU compiler can compile for NVIDIA cards that are not there, given their figures."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from opd_jax.errors import UserError, first_line
from opd_jax.hosts import gpu_memory
from opd_jax.planning import chips

PER_MACHINE = 8
_CUDNN_VERSION = 9, 10


class Card(NamedTuple):
    """The figures are those of the SXM models, as XLA's own descriptions give them."""

    kind: str
    capability: int
    memory_bytes: int
    cores: int = 132
    fpus_per_core: int = 128
    clock_ghz: float = 1.98
    l2_bytes: int = 50 * 2**20
    shared_bytes_per_core: int = 228 * 2**10


CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB", 8, 85_100_068_864, 108, 64, 1.41, 40 * 2**20, 164 * 2**10
    ),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 84_942_979_072),
    "h200": Card("NVIDIA H200", 9, 151_397_597_184),
}


def usable_bytes(card: Card) -> float:
    """Returns the share of a card's memory that a run gives to JAX, as the command line sets it."""
    return card.memory_bytes * gpu_memory.share()


def devices(card: Card, count: int) -> list[jax.Device]:
    """Loads the GPU compiler into this process. It opens no GPU and needs no driver."""
    shape = f"1x{-(-count // PER_MACHINE)}x{min(count, PER_MACHINE)}"
    try:
        described = topologies.get_topology_desc(
            "plan", "cuda", target_config=_target_config(card), topology=shape
        )
    except RuntimeError as error:
        raise UserError(
            f"plan needs JAX's GPU compiler, which runs on Linux ({first_line(error)}). "
            "Use `make plan`, or install it with: pip install '.[cuda]'"
        ) from error
    return described.devices


def answering_for(card: Card) -> contextlib.AbstractContextManager[object]:
    """Answers the questions that JAX would put to a local GPU before it uses cuDNN."""
    major, minor = _CUDNN_VERSION
    return mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 10_000 * major + 100 * minor,
        check_compute_capability=lambda least: card.capability >= float(least),
        is_cuda_compute_capability_equal=lambda other: card.capability == float(other),
    )


def _target_config(card: Card) -> str:
    """Returns a `GpuTargetConfigProto` as text."""
    major, minor = _CUDNN_VERSION
    features = "ACCELERATED_FEATURES" if card.capability == 9 else "NONE"
    figures = {
        "cuda_compute_capability": f"{{ major: {card.capability} feature_extension: {features} }}",
        "device_memory_size": card.memory_bytes,
        "memory_bandwidth": int(chips.KNOWN[card.kind].memory_bytes_per_second),
        "core_count": card.cores,
        "fpus_per_core": card.fpus_per_core,
        "clock_rate_ghz": card.clock_ghz,
        "l2_cache_size": card.l2_bytes,
        "shared_memory_per_core": card.shared_bytes_per_core,
        "shared_memory_per_block_optin": card.shared_bytes_per_core - 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"registers_per_{scope}_limit": 2**16 for scope in ("core", "block")},
        **{
            f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
        },
        **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{f"{part}_version": '"12.9.0"' for part in ("driver", "runtime")},
        "dnn_version": f'"{major}.{minor}.0"',
    }
    listed = " ".join(f"{name}: {value}" for name, value in figures.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.kind}" '
        f"dnn_version_info {{ major: {major} minor: {minor} }} gpu_device_info {{ {listed} }}"
    )
