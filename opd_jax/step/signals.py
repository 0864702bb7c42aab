"""A step measures these signals beside its loss. NaN marks an empty mean.

Those that need both models' whole distributions come from a few probes in each response, and the
others from every token's two log-probabilities.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.objectives.inputs import renormalised
from opd_jax.ops import backends, chunks, head, topk
from opd_jax.ops.distribution import Distribution, floored
from opd_jax.packing import Packs
from opd_jax.step import score
from opd_jax.step.spec import StepSpec
from opd_jax.text.masks import TokenTables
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


def _spread(rows: Rows, positions_RC: jax.Array, weights_RC: jax.Array) -> jax.Array:
    places = jnp.arange(len(positions_RC))[:, None], positions_RC
    return jnp.zeros(rows.ids_RT.shape, jnp.float32).at[places].add(weights_RC, mode="drop")


def _probe_weights(rows: Rows) -> jax.Array:
    """Returns [R, T] weights, which add up to a row's length, at evenly spaced positions.

    A response's own length decides how many there are. The tokens' sum shifts them, so that no
    position is favoured.
    """
    lengths_R1, index_C = rows.lengths_R[:, None], jnp.arange(_MOST_PROBES)
    counts_R1 = (lengths_R1 // _TOKENS_PER_PROBE).clip(_FEWEST_PROBES, _MOST_PROBES)
    spread_R1 = lengths_R1.clip(1)
    total_R1 = rows.ids_RT.astype(jnp.uint32).sum(1, keepdims=True, where=rows.is_real_RT)
    shift_R1 = (total_R1 % spread_R1.astype(jnp.uint32)).astype(jnp.int32)
    positions_RC = (index_C % counts_R1 * spread_R1 + shift_R1) // counts_R1
    weights_RT = _spread(
        rows, positions_RC, jnp.where(index_C < counts_R1, lengths_R1 / counts_R1, 0)
    )
    return weights_RT * rows.alignment.is_compared_RT if rows.alignment else weights_RT


def _gap_weights(rows: Rows) -> jax.Array:
    fresh_R1, last_R1 = rows.fresh_R[:, None], (rows.lengths_R[:, None] - 1).clip(0)
    span_R1 = (fresh_R1 - 1).clip(0)
    positions_RC = last_R1 - span_R1 + span_R1 * jnp.arange(GAP_POSITIONS) // (GAP_POSITIONS - 1)
    return _spread(rows, positions_RC, fresh_R1 / GAP_POSITIONS)


def _summary(model: Distribution, k: int) -> Probed:
    _, ids_MK = topk.sharded_top_k(model.logits_MV, k)
    return Probed(ids_MK, model.at(ids_MK), model.entropy())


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


class SpotChecks:
    """The student's whole head runs at a few positions, beside the sampler's and the teacher's."""

    def __init__(
        self,
        spec: StepSpec,
        tables: TokenTables,
        rows: Rows,
        student: head.Head,
        teacher: head.Head | None,
    ) -> None:
        """Without the `teacher`'s head, it checks only the sampler."""
        self._spec, self._tables, self._rows = spec, tables, rows
        self._student, self._teacher = student, teacher
        self._weights_RT = {} if rows.logprobs_RT is None else {"gap": _gap_weights(rows)}
        self._weights_RT |= {"probe": _probe_weights(rows)} if teacher else {}

    @jax.named_scope("signals")
    def __call__(
        self, packs: Packs, student_BCD: jax.Array, teacher_BCD: IfNeeded
    ) -> tuple[jax.Array, Sums]:
        """Estimates sums over the tokens: of the sampler's gap, and of the probes' for `means`."""
        if not self._weights_RT:
            return jnp.float32(0), {}
        weights_BC, *others = jax.tree.map(
            packs.student.take, (self._weights_RT, self._rows.ids_RT, self._rows.logprobs_RT)
        )
        is_spot_BC = jnp.stack([*weights_BC.values()]).any(0)
        (spot_BC,) = jax.vmap(
            functools.partial(jnp.nonzero, size=is_spot_BC.shape[1], fill_value=is_spot_BC.shape[1])
        )(is_spot_BC)
        weights_BC, *arrays = jax.tree.map(
            jax.vmap(lambda x_C, spot_C: x_C.at[spot_C].get(mode="fill", fill_value=0)),
            tree := (weights_BC, student_BCD, teacher_BCD if self._teacher else None, *others),
            jax.tree.map(lambda _: spot_BC, tree),
        )
        limit = min(max(packs.size.tokens // 16, 32), backends.sizes().head_chunk)
        values = packs.map_positions(self._of_chunk, arrays, limit, is_spot_BC.sum(1).max())

        def total(name: str, x_BC: jax.Array) -> jax.Array:
            return jnp.where(weights_BC[name] > 0, weights_BC[name] * x_BC, 0).sum()

        gap = total("gap", values.pop("gap")) if "gap" in values else jnp.float32(0)
        return gap, {name: total("probe", x_BC) for name, x_BC in values.items()}

    def _of_chunk(self, chunk: list[jax.Array]) -> Sums:
        (student_MD, teacher_MD, ids_M, sampled_M), spec, values = chunk, self._spec, {}
        student = Distribution.of(head.logits(self._student, student_MD, spec.student_temperature))
        if sampled_M is not None:
            values["gap"] = jnp.abs(
                student.at_token(head.event_ids(self._student, ids_M)) - sampled_M
            )
        if not self._teacher:
            return values
        if self._tables.translation:
            is_shared_V = score.shared_only(self._student, self._tables).is_token_V
            student = Distribution.of(jnp.where(is_shared_V, student.logits_MV, -jnp.inf))
        teacher = Distribution.of(head.logits(self._teacher, teacher_MD, spec.teacher_temperature))
        values |= compare(
            student, _summary(teacher, min(spec.objective.settings.k, len(self._tables.is_token_V)))
        )
        return values | {"all": jnp.ones(len(ids_M)), "overlapping": values["overlap"] > 0}


def means(sums_by_update: Sums) -> Sums:
    totals = jax.tree.map(jnp.sum, sums_by_update)
    everywhere, overlapping = totals.pop("all"), totals.pop("overlapping")
    return {
        name: total / (overlapping if name == "overlap_advantage" else everywhere)
        for name, total in totals.items()
    }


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
