"""Matrix products against weights that are stored [outputs, inputs]."""

import functools

import jax
import jax.numpy as jnp

# Up to this many rows, a CPU spends more time rearranging a weight than multiplying by it.
_FEW_ROWS = 64


@functools.partial(jax.jit, static_argnames="dtype")
def project(inputs_D: jax.Array, weight_OD: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`inputs @ weight.T`, with a result in `dtype`."""

    def plain(inputs_D: jax.Array, weight_OD: jax.Array) -> jax.Array:
        return jnp.einsum("...d,od->...o", inputs_D, weight_OD, preferred_element_type=dtype)

    def weight_first(inputs_D: jax.Array, weight_OD: jax.Array) -> jax.Array:
        # Without the barriers, XLA folds both transposes back into the plain product.
        inputs_DB = jax.lax.optimization_barrier(inputs_D.reshape(-1, inputs_D.shape[-1]).T)
        outputs_OB = jnp.matmul(weight_OD, inputs_DB, preferred_element_type=dtype)
        return jax.lax.optimization_barrier(outputs_OB).T.reshape(*inputs_D.shape[:-1], -1)

    if inputs_D.size > _FEW_ROWS * inputs_D.shape[-1]:
        return plain(inputs_D, weight_OD)
    return jax.lax.platform_dependent(inputs_D, weight_OD, cpu=weight_first, default=plain)
