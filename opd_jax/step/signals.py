"""A step measures these signals beside its loss. NaN marks an empty mean.

Those that need both models' whole distributions come from a few probes in each response, and the
others from every token's two log-probabilities.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.objectives.inputs import renormalised
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution, floored
from opd_jax.types import IfNeeded, Rows

Sums = dict[str, jax.Array]

# Where each stretch of positions starts.
STRETCHES = (0, 16, 64, 256, 1024, 4096)
PERCENTILES = (5, 50, 95)
# In nats: the teacher finds the token 22,000 times less likely than the student does.
FORBIDDEN_GAP = 10.0
# Positions of each response at which the trainer's log-probability is set against the sampler's.
# All of them would cost the pass over the student's whole head that `topk` exists to avoid.
GAP_POSITIONS = 4

_FEWEST_PROBES, _MOST_PROBES, _TOKENS_PER_PROBE = 4, 32, 64
_SHORT_SHARE, _SHORTEST_SORT = 8, 256


class Probed(NamedTuple):
    """This is a model's top K and its entropy at each probe."""

    ids_K: jax.Array
    logprobs_K: jax.Array
    entropy: jax.Array


def _probes(rows: Rows) -> tuple[jax.Array, jax.Array]:
    """Returns evenly spaced positions and their weights, which add up to a row's length, [B, C].

    A response's own length decides how many count, so neither the cap nor its bucket matters. The
    tokens' sum shifts them, so that no position is favoured.
    """
    most = min(max(rows.ids_RT.shape[1] // _TOKENS_PER_PROBE, _FEWEST_PROBES), _MOST_PROBES)
    lengths_B1, index_C = rows.lengths_R[:, None], jnp.arange(most)
    counts_B1, spread_B1 = (
        (lengths_B1 // _TOKENS_PER_PROBE).clip(_FEWEST_PROBES, most),
        lengths_B1.clip(1),
    )
    total_B1 = rows.ids_RT.astype(jnp.uint32).sum(1, keepdims=True, where=rows.is_real_RT)
    shift_B1 = (total_B1 % spread_B1.astype(jnp.uint32)).astype(jnp.int32)
    positions_BC = (index_C % counts_B1 * spread_B1 + shift_B1) // counts_B1
    return positions_BC, jnp.where(index_C < counts_B1, lengths_B1 / counts_B1, 0)


def _summary(model: Distribution, k: int) -> Probed:
    _, ids_MK = topk.sharded_top_k(model.logits_MV, k)
    return Probed(ids_MK, model.at(ids_MK), model.entropy())


@jax.named_scope("signals")
def probe(own: head.Head, hidden_BTD: jax.Array, rows: Rows, k: int, temperature: float) -> Probed:
    def of_chunk(hidden_MD: jax.Array) -> Probed:
        return _summary(Distribution.of(head.logits(own, hidden_MD, temperature)), k)

    hidden_BCD = chunks.at_positions(hidden_BTD, _probes(rows)[0])
    return chunks.map_positions(of_chunk, hidden_BCD, head.chunk_length(hidden_BCD))


def compare(student: Distribution, teacher: Probed) -> Sums:
    """Returns [M] of each signal. `overlap_advantage` is 0 where the two top-K sets do not meet."""
    own = _summary(student, teacher.ids_K.shape[1])
    log_p_MK, log_q_MK = student.at(teacher.ids_K), teacher.logprobs_K
    # A vocabulary can have fewer than K tokens.
    is_token_MK = log_q_MK > -jnp.inf
    in_both_MK = is_token_MK & (teacher.ids_K[..., None] == own.ids_K[:, None]).any(-1)
    size_M = in_both_MK.sum(-1)
    ours_MK, theirs_MK = renormalised(log_p_MK, in_both_MK), renormalised(log_q_MK, in_both_MK)
    return {
        "overlap": size_M / is_token_MK.sum(-1),
        "overlap_advantage": (jnp.exp(ours_MK) * (theirs_MK - ours_MK)).sum(-1) / size_M.clip(1),
        "student_mass_on_overlap": (jnp.exp(log_p_MK) * in_both_MK).sum(-1),
        "teacher_mass_on_overlap": (jnp.exp(log_q_MK) * in_both_MK).sum(-1),
        "student_mass_on_support": jnp.exp(log_p_MK).sum(-1),
        "teacher_mass_on_support": jnp.exp(log_q_MK).sum(-1),
        "teacher_entropy": teacher.entropy,
        "entropy_gap": jnp.abs(teacher.entropy - own.entropy),
    }


@jax.named_scope("signals")
def probe_sums(
    own: head.Head, hidden_BTD: jax.Array, rows: Rows, teacher: Probed, temperature: float
) -> Sums:
    """Compares the student with the teacher's probes, for `means` to make means over tokens."""

    def of_chunk(chunk: tuple[jax.Array, Probed]) -> Sums:
        return compare(Distribution.of(head.logits(own, chunk[0], temperature)), chunk[1])

    positions_BC, weights_BC = _probes(rows)
    hidden_BCD = chunks.at_positions(hidden_BTD, positions_BC)
    teacher = jax.tree.map(lambda x_BC: x_BC[:, : positions_BC.shape[1]], teacher)
    values = chunks.map_positions(of_chunk, (hidden_BCD, teacher), head.chunk_length(hidden_BCD))
    if rows.alignment:
        weights_BC *= chunks.at_positions(rows.alignment.is_compared_RT, positions_BC)
    values |= {"all": jnp.ones_like(weights_BC), "overlapping": values["overlap"] > 0}
    return jax.tree.map(lambda x_BC: jnp.where(weights_BC > 0, weights_BC * x_BC, 0).sum(), values)


def means(sums_by_update: Sums) -> Sums:
    totals = jax.tree.map(jnp.sum, sums_by_update)
    everywhere, overlapping = totals.pop("all"), totals.pop("overlapping")
    return {
        name: total / (overlapping if name == "overlap_advantage" else everywhere)
        for name, total in totals.items()
    }


def sampler_gap(own: head.Head, hidden_BTD: jax.Array, rows: Rows, temperature: float) -> jax.Array:
    """Estimates the sum over tokens of the gap between the sampler's and the trainer's values."""
    if rows.logprobs_RT is None:
        return jnp.float32(0)
    last_B1 = (rows.lengths_R[:, None] - 1).clip(0)
    positions_BC = last_B1 * jnp.arange(GAP_POSITIONS) // (GAP_POSITIONS - 1)
    hidden_BCD, ids_BC, sampled_BC = (
        chunks.at_positions(x_BT, positions_BC)
        for x_BT in (hidden_BTD, rows.ids_RT, rows.logprobs_RT)
    )
    logprobs_BC = head.token_logprobs(own, hidden_BCD, ids_BC, temperature=temperature)
    gap_B = jnp.abs(logprobs_BC - sampled_BC).mean(-1)
    return jnp.where(rows.lengths_R > 0, gap_B * rows.lengths_R, 0).sum()


@jax.named_scope("signals")
def of_tokens(rows: Rows, log_q_RT: IfNeeded, loss_mask_RT: jax.Array) -> Sums:
    """Measures from every token. With different tokenizers, a span counts as one token."""
    # Every device gets these arrays anyway, as outputs, so it works on them with no exchange.
    rows, log_q_RT, loss_mask_RT = jax.tree.map(sharding.constrain, (rows, log_q_RT, loss_mask_RT))
    log_p_RT, real_RT = rows.logprobs_RT, rows.is_real_RT
    repeats_RT = _repeats(rows.ids_RT, rows.lengths_R.max())
    signals = {"repetition": repeats_RT.mean(where=real_RT)}
    if log_q_RT is None:
        return signals

    if alignment := rows.alignment:
        real_RT &= alignment.is_compared_RT
        if alignment.span_RT is not None:
            log_p_RT = chunks.sum_into(log_p_RT, alignment.span_RT, log_p_RT.shape[1])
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
    """Builds exact percentiles bit by bit from counts, since a large sort is slow on a TPU."""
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
    """Returns float32 as unsigned integers in the same order."""
    bits = values.view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))
