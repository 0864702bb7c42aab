"""The platform decides the dtype, the attention kernels, some sizes and the compiler's options."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema

# `with backends.choice(settings.mesh.attention):` traces with that setting.
choice = jax.make_user_context("auto")


@dataclasses.dataclass(frozen=True)
class Sizes:
    """These change a program's speed, and not its result."""

    # Positions that one device projects onto the vocabulary at once.
    head_chunk: int
    # Positions that plain attention takes at once: queries and keys of a sequence, and cached ones.
    attention_block: int
    cache_block: int
    # Positions in a page of the KV cache, for short sequences and for those past 4,096.
    pages: tuple[int, int]
    # A slot whose response has ended waits for the round's end. Between rounds, a GPU waits for
    # its host, and the devices for each other.
    passes_a_round: int
    # Positions of a pack that the delta rule takes at once.
    delta_chunk: int
    # Top-p makes so many attempts before it asks whether more are needed. A GPU asks its host.
    blind_attempts: int = 0
    # From this cap on, the last responses move to a quarter of the slots, as often as `tails` says.
    # Each costs one more token loop to compile, and pays only where arithmetic bounds a pass.
    tails: int = 0
    shortest_tail: int = 256

    def page(self, length: int) -> int:
        return self.pages[length > 4096]

    def slot_counts(self, slots: int, sampling: schema.Sampling) -> list[int]:
        has_tail = sampling.max_new_tokens >= self.shortest_tail and not sampling.ignore_stop
        return [
            slots,
            *(slots // 4**n for n in range(1, 1 + self.tails * has_tail) if slots >= 2 * 4**n),
        ]


_ACCELERATOR = Sizes(1024, 1024, 16_384, (256, 1024), passes_a_round=16, delta_chunk=128)
SIZES = {
    "cpu": Sizes(256, 128, 1024, (64, 64), passes_a_round=1, delta_chunk=32, tails=2),
    "gpu": dataclasses.replace(_ACCELERATOR, blind_attempts=3),
    "tpu": _ACCELERATOR,
}


def sizes() -> Sizes:
    """Returns those of the platform that the code is traced for."""
    return SIZES[sharding.platform()]


@dataclasses.dataclass(frozen=True)
class Backend:
    platform: str
    # What the models compute in.
    dtype: jnp.dtype
    # As in `mesh.attention`.
    attention: str

    @classmethod
    def of(cls, mesh: Mesh, precision: schema.Precision, attention: str) -> "Backend":
        device = mesh.devices.flat[0]
        return cls(device.platform, compute_dtype(precision, device), attention)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # Float32 has to mean float32: accelerators would round a product's inputs otherwise.
        precision = "highest" if self.dtype == jnp.float32 else None
        with choice(self.attention), jax.default_matmul_precision(precision):
            yield

    @property
    def compiler_options(self) -> dict[str, str]:
        if self.platform == "tpu":
            # Gathers a weight in one piece, and not as a ring of small products for each use.
            return {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"}
        if self.platform == "cpu":
            # By default it starts every operation as early as it can, which doubles the scratch.
            return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
        return {}


def compute_dtype(settings: schema.Precision, device: jax.Device) -> jnp.dtype:
    if settings.compute != "auto":
        return jnp.dtype(settings.compute)
    # NVIDIA has bfloat16 from compute capability 8.0. AMD reports a name, such as gfx90a.
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    native = device.platform == "tpu" or not capability.isdigit() or int(capability) >= 8
    return jnp.dtype(jnp.bfloat16 if native else jnp.float32)


def for_sequences(dtype: jnp.dtype, head_width: int) -> Literal["splash", "cudnn", "plain"]:
    if choice.value != "auto":
        return choice.value
    if sharding.platform() == "tpu":
        return "splash"
    # A card that has no kernel for heads so wide refuses them, and the run says so.
    suits_cudnn = dtype == jnp.bfloat16 and head_width % 8 == 0
    return "cudnn" if suits_cudnn and _has_cudnn_attention() else "plain"


def for_pages(
    dtype: jnp.dtype, int8_cache: bool, head_width: int
) -> Literal["tpu", "cudnn", "plain"]:
    """The TPU's kernel rounds keys and values to bfloat16, and cuDNN reads no int8."""
    kernel = for_sequences(dtype, head_width)
    if kernel == "splash":
        return "tpu" if dtype == jnp.bfloat16 else "plain"
    return "plain" if int8_cache else kernel


def _has_cudnn_attention() -> bool:
    if sharding.platform() != "gpu":
        return False
    if not sharding.is_at_hand():
        return True  # Every card that `plan` knows has it.
    # NVIDIA's, from Ampere on. AMD reports a name, such as gfx90a.
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
