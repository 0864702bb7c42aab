"""How an update's per-token losses become one number."""

import jax
import jax.numpy as jnp


def token_weights(
    loss_mask_RT: jax.Array, reduction: str, rows: jax.Array | None = None
) -> jax.Array:
    """Weights whose dot product with the per-token losses is the update's loss.

    They come from the whole update, so micro-batches only have to add up their parts. `token` is
    the mean over unmasked tokens; `sequence` is the mean, over the responses that have any, of
    each response's own mean; `sum` is the mean of every response's sum. `rows` counts
    the responses, if the mask also has rows of padding.
    """
    tokens_R = loss_mask_RT.sum(-1, dtype=jnp.float32)
    if reduction == "sum":
        return loss_mask_RT / jnp.maximum(len(loss_mask_RT) if rows is None else rows, 1.0)
    if reduction == "token":
        return loss_mask_RT / jnp.maximum(tokens_R.sum(), 1)
    return loss_mask_RT / jnp.maximum(tokens_R * (tokens_R > 0).sum(), 1)[:, None]
