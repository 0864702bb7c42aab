"""Signals that need both models' whole distributions, from a few positions of each response."""

import jax
import jax.numpy as jnp

from opd_jax.objectives.divergences import renormalised
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution
from opd_jax.text import masks
from opd_jax.types import Alignment, Probed

Sums = dict[str, jax.Array]

_FEWEST, _MOST, _TOKENS_PER_PROBE = 4, 32, 64


def per_response(cap: int) -> int:
    """The most probes that a response takes, if it ends within `cap`."""
    return min(max(cap // _TOKENS_PER_PROBE, _FEWEST), _MOST)


def _counts(lengths_B: jax.Array, most: int, by_length: bool) -> jax.Array | int:
    """[B, 1] if by each response's own length, so that neither the cap nor its bucket matters."""
    if not by_length:
        return most
    return jnp.minimum((lengths_B[:, None] // _TOKENS_PER_PROBE).clip(_FEWEST, _MOST), most)


def positions(
    ids_BT: jax.Array, lengths_B: jax.Array, count: int = 0, by_length: bool = False
) -> jax.Array:
    """[B, C], evenly spaced. The tokens' sum shifts them, so that no position is favoured.

    With `by_length`, a short response takes fewer than C, and then repeats them.
    """
    most = count or per_response(ids_BT.shape[1])
    counts_B1 = _counts(lengths_B, most, by_length)
    spread_B1, real_BT = lengths_B[:, None].clip(1), masks.within(lengths_B, ids_BT.shape[1])
    total_B1 = ids_BT.astype(jnp.uint32).sum(1, keepdims=True, where=real_BT)
    shift_B1 = total_B1 % spread_B1.astype(jnp.uint32)
    return (jnp.arange(most) % counts_B1 * spread_B1 + shift_B1.astype(jnp.int32)) // counts_B1


def at(array_BT: jax.Array, positions_BC: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, chosen: row[chosen])(array_BT, positions_BC)


def _summary(model: Distribution, k: int) -> Probed:
    _, ids_MK = topk.sharded_top_k(model.logits_MV, k)
    return Probed(ids_MK, model.at(ids_MK), model.entropy())


@jax.named_scope("signals")
def of_teacher(own: head.Head, hidden_BCD: jax.Array, k: int, temperature: float) -> Probed:
    def of_chunk(hidden_MD: jax.Array) -> Probed:
        return _summary(Distribution.of(head.logits(own, hidden_MD, temperature)), k)

    return chunks.map_positions(of_chunk, hidden_BCD, limit=head.chunk_length(hidden_BCD))


def compare(student: Distribution, teacher: Probed) -> Sums:
    """[M] each. `overlap_advantage` is 0 where the two top-K sets do not meet."""
    own = _summary(student, teacher.ids_CK.shape[1])
    log_p_MK, log_q_MK = student.at(teacher.ids_CK), teacher.logprobs_CK
    # A vocabulary can have fewer than K tokens.
    is_token_MK = log_q_MK > -jnp.inf
    in_both_MK = is_token_MK & (teacher.ids_CK[..., None] == own.ids_CK[:, None]).any(-1)
    size_M = in_both_MK.sum(-1)
    ours_MK, theirs_MK = renormalised(log_p_MK, in_both_MK), renormalised(log_q_MK, in_both_MK)
    return {
        "overlap": size_M / is_token_MK.sum(-1),
        "overlap_advantage": (jnp.exp(ours_MK) * (theirs_MK - ours_MK)).sum(-1) / size_M.clip(1),
        "student_mass_on_overlap": (jnp.exp(log_p_MK) * in_both_MK).sum(-1),
        "teacher_mass_on_overlap": (jnp.exp(log_q_MK) * in_both_MK).sum(-1),
        "student_mass_on_support": jnp.exp(log_p_MK).sum(-1),
        "teacher_mass_on_support": jnp.exp(log_q_MK).sum(-1),
        "teacher_entropy": teacher.entropy_C,
        "entropy_gap": jnp.abs(teacher.entropy_C - own.entropy_C),
    }


@jax.named_scope("signals")
def sums(
    own: head.Head,
    hidden_BTD: jax.Array,
    ids_BT: jax.Array,
    lengths_B: jax.Array,
    teacher: Probed,
    alignment: Alignment | None,
    temperature: float,
    by_length: bool = False,
) -> Sums:
    """A response's probes share its length as weight, so that `means` are means over tokens."""

    def of_chunk(hidden_MD: jax.Array, teacher: Probed) -> Sums:
        return compare(Distribution.of(head.logits(own, hidden_MD, temperature)), teacher)

    most = teacher.entropy_C.shape[1]
    positions_BC = positions(ids_BT, lengths_B, most, by_length)
    hidden_BCD = at(hidden_BTD, positions_BC)
    values = chunks.map_positions(
        of_chunk, hidden_BCD, teacher, limit=head.chunk_length(hidden_BCD)
    )
    counts_B1 = _counts(lengths_B, most, by_length)
    weights_BC = jnp.where(jnp.arange(most) < counts_B1, lengths_B[:, None] / counts_B1, 0)
    if alignment:
        weights_BC *= at(alignment.is_compared_T, positions_BC)
    values |= {"all": jnp.ones_like(weights_BC), "overlapping": values["overlap"] > 0}
    return jax.tree.map(lambda x_BC: jnp.where(weights_BC > 0, weights_BC * x_BC, 0).sum(), values)


def means(sums_by_update: Sums) -> Sums:
    totals = jax.tree.map(jnp.sum, sums_by_update)
    everywhere, overlapping = totals.pop("all"), totals.pop("overlapping")
    return {
        name: total / (overlapping if name == "overlap_advantage" else everywhere)
        for name, total in totals.items()
    }
