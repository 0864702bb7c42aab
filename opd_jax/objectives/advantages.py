"""How much better a response did than the others of its group."""

import numpy as np

_EPSILON = 1e-6


def of_groups(rewards_PG: np.ndarray) -> np.ndarray:
    """`(reward - mean) / (std + 1e-6)`, with the sample's deviation.

    NaN marks a response with no reward, which gets 0 and does not count for its group.
    """
    rewards = np.ma.masked_invalid(np.asarray(rewards_PG, np.float64))
    spread = rewards.std(1, ddof=1, keepdims=True) + _EPSILON
    advantages_PG = ((rewards - rewards.mean(1, keepdims=True)) / spread).filled(0)
    # Exactly 0: the rounding of a mean would otherwise be scaled up.
    return np.where(is_tied(rewards_PG)[:, None], 0, advantages_PG).astype(np.float32)


def is_tied(rewards_PG: np.ndarray) -> np.ndarray:
    """[P]: whether a group has no two different rewards, and so nothing to learn from."""
    return ~(np.fmax.reduce(rewards_PG, 1) > np.fmin.reduce(rewards_PG, 1))
