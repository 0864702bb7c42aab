"""Chooses the tokens on which the two models are compared."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.ops import topk


class Support(NamedTuple):
    """A set of tokens a position, in a fixed number of entries. No valid token appears twice."""

    ids_MK: jax.Array
    valid_MK: jax.Array

    def holds(self, ids_MJ: jax.Array) -> jax.Array:
        return (self.valid_MK[:, None] & (self.ids_MK[:, None] == ids_MJ[..., None])).any(-1)

    def joined(self, other: "Support") -> "Support":
        new_MJ = other.valid_MK & ~self.holds(other.ids_MK)
        return Support(jnp.hstack([self.ids_MK, other.ids_MK]), jnp.hstack([self.valid_MK, new_MJ]))


def choose(
    settings: schema.Objective,
    *,
    student_MV: jax.Array | None,
    teacher_MV: jax.Array,
    tokens_M: jax.Array,
    is_compared_V: jax.Array,
) -> Support:
    """From logits, with no gradient. The teacher's support needs none of the student's."""

    def of(ids_MK: jax.Array) -> Support:
        return Support(ids_MK, is_compared_V.at[ids_MK].get(mode="fill", fill_value=False))

    def top(logits_MV: jax.Array | None) -> Support:
        assert logits_MV is not None
        k = min(settings.k, len(is_compared_V))
        return of(topk.sharded_top_k(jax.lax.stop_gradient(logits_MV), k)[1])

    support = top(student_MV if settings.support == "student" else teacher_MV)
    if settings.support == "union":
        support = support.joined(top(student_MV))
    if settings.support == "intersection":
        in_both_MK = support.valid_MK & top(student_MV).holds(support.ids_MK)
        support = Support(support.ids_MK, in_both_MK)
    return support.joined(of(tokens_M[:, None])) if settings.add_sampled else support
