"""The dtype that the models compute in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.ops import kernels


def compute_dtype(settings: schema.Precision, device: jax.Device) -> jnp.dtype:
    if settings.compute != "auto":
        return jnp.dtype(settings.compute)
    # NVIDIA has bfloat16 from compute capability 8.0. AMD reports a name, such as gfx90a.
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    native = device.platform == "tpu" or not capability.isdigit() or int(capability) >= 8
    return jnp.dtype(jnp.bfloat16 if native else jnp.float32)


@contextlib.contextmanager
def numerics(settings: schema.Settings, dtype: jnp.dtype) -> Iterator[None]:
    """Traces with the run's attention kernels and precision."""
    with kernels.choice(settings.mesh.attention), exact_matmuls(dtype):
        yield


def exact_matmuls(dtype: jnp.dtype) -> contextlib.AbstractContextManager[Any]:
    """Makes float32 mean float32: accelerators would round a product's inputs otherwise."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else None)
