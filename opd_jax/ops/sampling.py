"""Draws tokens with temperature, top-k and top-p, exactly and without sorting the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.ops import backends, topk


class Draw(NamedTuple):
    ids_B: jax.Array
    # Both are of the distribution before top-k and top-p cut it.
    logprobs_B: jax.Array
    entropy_B: jax.Array


def draw(
    keys_B: jax.Array, logits_BV: jax.Array, *, temperature: float, top_k: int, top_p: float
) -> Draw:
    """One token a row. Temperature 0 is greedy; top-p applies to what top-k leaves."""
    shifted_BV = (logits_BV - logits_BV.max(-1, keepdims=True)) / (temperature or 1.0)
    weights_BV = jnp.exp(shifted_BV)
    total_B = weights_BV.sum(-1)
    # A forbidden token has weight 0 and logit -inf, whose product would be NaN.
    mean_logit_B = jnp.where(weights_BV > 0, weights_BV * shifted_BV, 0).sum(-1) / total_B

    if temperature == 0:
        ids_B = logits_BV.argmax(-1)
    else:
        kept_BV = weights_BV
        if top_k:
            kept_BV = jnp.where(weights_BV >= topk.top_k(weights_BV, top_k)[0][:, -1:], kept_BV, 0)
        ids_B = _draw_from_nucleus(keys_B, topk.in_blocks(kept_BV, 0.0), top_p)

    chosen_B = jnp.take_along_axis(weights_BV, ids_B[:, None], axis=-1, mode="clip")[:, 0]
    return Draw(ids_B, jnp.log(chosen_B / total_B), jnp.log(total_B) - mean_logit_B)


class _Attempt(NamedTuple):
    number: jax.Array
    pending_B: jax.Array
    ids_B: jax.Array
    # The candidates are the tokens heavier than the floor; their mass is kept by block.
    floor_B: jax.Array
    block_mass: jax.Array


def _draw_from_nucleus(keys_B: jax.Array, blocks: jax.Array, top_p: float) -> jax.Array:
    """Rejection sampling: a token is in the nucleus if the heavier ones hold less than `top_p`.

    A rejected token rules out every token as light as it, so the candidates shrink towards the
    nucleus and never lose a part of it. An attempt is one pass over the vocabulary, and succeeds
    with probability `top_p` or more.
    """
    block_mass = blocks.sum(-1)
    no_floor_B = jnp.zeros(len(blocks))
    if top_p == 1:
        return jax.vmap(_propose)(keys_B, blocks, block_mass, no_floor_B)[0]
    nucleus_mass_B = top_p * block_mass.sum(-1)

    def attempt(last: _Attempt) -> _Attempt:
        fresh_keys_B = jax.vmap(jax.random.fold_in, (0, None))(keys_B, last.number)
        ids_B, weight_B = jax.vmap(_propose)(fresh_keys_B, blocks, last.block_mass, last.floor_B)
        heavier_mass = jnp.where(blocks > weight_B[:, None, None], blocks, 0).sum(-1)
        # False for NaN, so a broken model cannot keep the loop running.
        rejected_B = (heavier_mass.sum(-1) >= nucleus_mass_B) & (weight_B > last.floor_B)
        return _Attempt(
            number=last.number + 1,
            pending_B=last.pending_B & rejected_B,
            ids_B=jnp.where(last.pending_B, ids_B, last.ids_B),
            floor_B=weight_B,
            block_mass=heavier_mass,
        )

    everyone_B = jnp.ones(len(blocks), bool)
    first = _Attempt(jnp.int32(0), everyone_B, no_floor_B.astype(jnp.int32), no_floor_B, block_mass)
    if count := backends.sizes().blind_attempts:
        first = jax.lax.fori_loop(0, count, lambda _, last: attempt(last), first)
    return jax.lax.while_loop(lambda last: last.pending_B.any(), attempt, first).ids_B


def _propose(
    key: jax.Array, blocks: jax.Array, block_mass: jax.Array, floor: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a block and then a token in it. Returns the token and its weight."""
    noise = jax.random.gumbel(key, (len(blocks) + topk.BLOCK,))
    block = jnp.argmax(jnp.log(block_mass) + noise[topk.BLOCK :])
    weights = blocks[block]
    place = jnp.argmax(jnp.log(jnp.where(weights > floor, weights, 0)) + noise[: topk.BLOCK])
    return block * topk.BLOCK + place, weights[place]
