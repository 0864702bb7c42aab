"""Matrix products against weights that are stored [outputs, inputs]."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

# Up to this many rows, a CPU spends more time rearranging a weight than multiplying by it.
_FEW_ROWS = 64
_OUTPUT_BLOCK = 4096


@functools.partial(jax.jit, static_argnames="dtype")
def project(inputs_D: jax.Array, weight_OD: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`inputs @ weight.T`, with a result in `dtype`."""

    def plain(inputs_D: jax.Array, weight_OD: jax.Array) -> jax.Array:
        # As a matrix, or the backward pass on a CPU would transpose each cotangent by itself.
        inputs_MD = inputs_D.reshape(-1, inputs_D.shape[-1])
        outputs_MO = jnp.einsum("md,od->mo", inputs_MD, weight_OD, preferred_element_type=dtype)
        return outputs_MO.reshape(*inputs_D.shape[:-1], -1)

    def weight_first(inputs_D: jax.Array, weight_OD: jax.Array) -> jax.Array:
        # Without the barriers, XLA folds both transposes back into the plain product.
        inputs_DB = jax.lax.optimization_barrier(inputs_D.reshape(-1, inputs_D.shape[-1]).T)
        outputs_OB = jnp.matmul(weight_OD, inputs_DB, preferred_element_type=dtype)
        # Or all that reads the result would be computed in both layouts.
        outputs_BO = with_layout_constraint(
            jax.lax.optimization_barrier(outputs_OB).T, Layout((0, 1))
        )
        return outputs_BO.reshape(*inputs_D.shape[:-1], -1)

    if inputs_D.size > _FEW_ROWS * inputs_D.shape[-1]:
        return plain(inputs_D, weight_OD)
    return jax.lax.platform_dependent(inputs_D, weight_OD, cpu=weight_first, default=plain)


def add_gradient(sum_OD: jax.Array, cotangent_MO: jax.Array, inputs_MD: jax.Array) -> jax.Array:
    """`sum + cotangent.T @ inputs`: adds the gradient of `project`'s weight."""

    def plain(sum_OD: jax.Array, cotangent_MO: jax.Array) -> jax.Array:
        product = jnp.einsum(
            "mo,md->od", cotangent_MO, inputs_MD, preferred_element_type=sum_OD.dtype
        )
        return sum_OD + product

    def in_blocks(sum_OD: jax.Array, cotangent_MO: jax.Array) -> jax.Array:
        # A CPU does not fuse the sum into the product, so it would hold a second whole gradient.
        def add_block(start: jax.Array | int, size: int, sum_OD: jax.Array) -> jax.Array:
            block = plain(
                jax.lax.dynamic_slice_in_dim(sum_OD, start, size),
                jax.lax.dynamic_slice_in_dim(cotangent_MO, start, size, axis=1),
            )
            return jax.lax.dynamic_update_slice_in_dim(sum_OD, block, start, axis=0)

        blocks, rest = divmod(len(sum_OD), _OUTPUT_BLOCK)
        sum_OD = jax.lax.fori_loop(
            0, blocks, lambda i, total: add_block(i * _OUTPUT_BLOCK, _OUTPUT_BLOCK, total), sum_OD
        )
        return add_block(blocks * _OUTPUT_BLOCK, rest, sum_OD)

    if len(sum_OD) <= _OUTPUT_BLOCK:
        return plain(sum_OD, cotangent_MO)
    return jax.lax.platform_dependent(sum_OD, cotangent_MO, cpu=in_blocks, default=plain)
