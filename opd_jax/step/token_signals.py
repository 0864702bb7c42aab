"""Signals from the responses' tokens and their two log-probabilities. NaN marks an empty mean."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.ops import chunks
from opd_jax.ops.distribution import floored
from opd_jax.text import masks
from opd_jax.types import Alignment, IfNeeded, Rollout

# Where each stretch of positions starts.
STRETCHES = (0, 16, 64, 256, 1024, 4096)
PERCENTILES = (5, 50, 95)
# In nats: the teacher finds the token 22,000 times less likely than the student does.
FORBIDDEN_GAP = 10.0
_SHORT_SHARE, _SHORTEST_SORT = 8, 256


@jax.named_scope("signals")
def measure(
    rollout: Rollout,
    teacher_logprobs_PGT: IfNeeded,
    loss_mask_PGT: jax.Array,
    alignment: Alignment | None,
) -> dict[str, jax.Array]:
    """With different tokenizers, a span counts as one token."""
    # Every device gets these arrays anyway, as outputs, so it works on them with no exchange.
    rollout, log_q_RT, loss_mask_RT, alignment = jax.tree.map(
        lambda x_PG: jax.lax.collapse(sharding.constrain(x_PG), 0, 2),
        (rollout, teacher_logprobs_PGT, loss_mask_PGT, alignment),
    )
    ids_RT, log_p_RT = rollout.ids_PGT, rollout.logprobs_PGT
    real_RT = masks.within(rollout.lengths_PG, ids_RT.shape[1])
    repeats_RT = _repeats(ids_RT, rollout.lengths_PG.max())
    signals = {"repetition": repeats_RT.mean(where=real_RT)}
    if log_q_RT is None:
        return signals

    if alignment:
        real_RT &= alignment.is_compared_T
        if alignment.span_T is not None:
            log_p_RT = chunks.sum_into(log_p_RT, alignment.span_T, ids_RT.shape[1])
    gaps_RT, q_RT = floored(log_p_RT) - floored(log_q_RT), jnp.exp(log_q_RT)
    return signals | {
        "negative_reward": (gaps_RT > 0).mean(where=real_RT),
        "log_ratio": gaps_RT.mean(where=real_RT),
        "forbidden": (gaps_RT > FORBIDDEN_GAP).mean(where=real_RT & loss_mask_RT),
        "teacher_prob_in_loops": q_RT.mean(where=real_RT & repeats_RT),
        "teacher_prob_elsewhere": q_RT.mean(where=real_RT & ~repeats_RT),
        **_by_position(gaps_RT, real_RT),
    }


def _repeats(ids_RT: jax.Array, longest: jax.Array) -> jax.Array:
    """Sorts only the start of the rows, if no response goes past it."""
    cap = ids_RT.shape[1]
    start = cap // _SHORT_SHARE
    if start < _SHORTEST_SORT:
        return ends_earlier_trigram(ids_RT)
    return jax.lax.cond(
        longest > start,
        lambda: ends_earlier_trigram(ids_RT),
        lambda: chunks.padded(ends_earlier_trigram(ids_RT[:, :start]), 1, cap),
    )


def ends_earlier_trigram(ids_RT: jax.Array) -> jax.Array:
    """Sorted stably, a 3-gram that is not the first of its kind follows an equal one."""
    rows, length = ids_RT.shape
    # Two ids that no token has, so that the first positions repeat nothing.
    before_RU = jnp.hstack([jnp.broadcast_to(jnp.array([-2, -1]), (rows, 2)), ids_RT])
    parts = [before_RU[:, shift : shift + length] for shift in range(3)]
    *parts, positions_RT = jax.lax.sort((*parts, jnp.indices(ids_RT.shape)[1]), num_keys=3)
    same_RT = jnp.stack([part[:, 1:] == part[:, :-1] for part in parts]).all(0)
    place = jax.vmap(lambda same, positions: jnp.zeros(length, bool).at[positions].set(same))
    return place(same_RT, positions_RT[:, 1:])


def _by_position(gaps_RT: jax.Array, real_RT: jax.Array) -> dict[str, jax.Array]:
    """Exact percentiles, built bit by bit from counts: a large sort is slow on a TPU."""
    length = gaps_RT.shape[1]
    starts = [start for start in STRETCHES if start < length]
    stretches = [slice(*ends) for ends in itertools.pairwise([*starts, length])]
    sizes_J = jnp.stack([real_RT[:, stretch].sum() for stretch in stretches])
    # In two parts, since 95 times a count of 23 million tokens overflows int32.
    hundreds_J1, rest_J1 = divmod(sizes_J[:, None] - 1, 100)
    ranks_JQ = hundreds_J1 * np.array(PERCENTILES) + rest_J1 * np.array(PERCENTILES) // 100
    keys_RT = jnp.where(real_RT, _ordered(gaps_RT), jnp.uint32(2**32 - 1))

    def set_bit(index: jax.Array, keys_JQ: jax.Array) -> jax.Array:
        tried_JQ = keys_JQ | jnp.uint32(2**31) >> index.astype(jnp.uint32)
        below_JQ = jnp.stack(
            [
                (keys_RT[:, stretch] < tried_Q[:, None, None]).sum((1, 2))
                for stretch, tried_Q in zip(stretches, tried_JQ, strict=True)
            ]
        )
        return jnp.where(below_JQ <= ranks_JQ, tried_JQ, keys_JQ)

    keys_JQ = jax.lax.fori_loop(0, 32, set_bit, jnp.zeros(ranks_JQ.shape, jnp.uint32))
    bits_JQ = jnp.where(keys_JQ >> 31, keys_JQ ^ jnp.uint32(2**31), ~keys_JQ)
    values_JQ = jnp.where(sizes_J[:, None] > 0, bits_JQ.view(jnp.float32), jnp.nan)
    return {
        f"gap_from_{start}_p{percentile:02d}": values_JQ[j, q]
        for j, start in enumerate(starts)
        for q, percentile in enumerate(PERCENTILES)
    }


def _ordered(values: jax.Array) -> jax.Array:
    """Float32 as unsigned integers in the same order."""
    bits = values.view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))
