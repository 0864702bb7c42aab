"""Which attention kernels the code that is being traced uses."""

from typing import Literal

import jax
import jax.numpy as jnp

from opd_jax import sharding

# `with kernels.choice(settings.mesh.attention):` traces with that setting.
choice = jax.make_user_context("auto")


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
