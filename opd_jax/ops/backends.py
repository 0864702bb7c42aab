"""The platform decides the dtype, the attention kernels and the compiler's options."""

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
class Backend:
    platform: str
    # What the models compute in.
    dtype: jnp.dtype
    # As in `mesh.attention`.
    attention: str
    # Into how many parts the mesh splits a batch.
    row_shards: int

    @classmethod
    def of(cls, mesh: Mesh, precision: schema.Precision, attention: str) -> "Backend":
        device = mesh.devices.flat[0]
        shards = mesh.size // mesh.shape["tensor"]
        return cls(device.platform, compute_dtype(precision, device), attention, shards)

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
    suits_cudnn = dtype == jnp.bfloat16 and head_width % 8 == 0 and head_width <= 128
    return "cudnn" if suits_cudnn and _has_cudnn_attention() else "plain"


def pages_the_cache(dtype: jnp.dtype) -> bool:
    """The paged kernel rounds keys and values to bfloat16, so float32 decodes without it."""
    is_tpu = choice.value == "splash" or (choice.value == "auto" and sharding.platform() == "tpu")
    return is_tpu and dtype == jnp.bfloat16


def _has_cudnn_attention() -> bool:
    if sharding.platform() != "gpu":
        return False
    if not sharding.is_at_hand():
        return True  # Every card that `plan` knows has it.
    # NVIDIA's, from Ampere on. AMD reports a name, such as gfx90a.
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
