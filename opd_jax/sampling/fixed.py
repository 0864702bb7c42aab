"""Responses that the student did not sample, as a rollout."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opd_jax.types import Rollout


def as_rollout(
    responses: Sequence[Sequence[int]], group_size: int, cap: int, stop_ids: Sequence[int]
) -> Rollout:
    """A response past `cap` is cut there, and like a sampled one gets no stop token."""
    kept = [ids[:cap] for ids in responses]
    ids_RT = np.zeros((len(kept), cap), np.int32)
    for row, ids in zip(ids_RT, kept, strict=True):
        row[: len(ids)] = ids
    lengths_R = np.array([len(ids) for ids in kept], np.int32)
    truncated_R = np.array([not ids or ids[-1] not in stop_ids for ids in kept])
    by_row: Any = ids_RT, lengths_R, truncated_R, None, None
    return jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), Rollout(*by_row))


def responses(rollout: Rollout) -> list[tuple[list[int], bool]]:
    """Each row's ids, and whether it is truncated. The rollout is on the host."""
    return [
        (rollout.ids_PGT[row][:length].tolist(), bool(rollout.truncated_PG[row]))
        for row, length in np.ndenumerate(rollout.lengths_PG)
    ]
