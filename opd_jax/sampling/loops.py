"""A response is caught in a loop when it has written the same tokens four times in a row.

The last three copies must also have 64 tokens between them, so a table's row of zeros goes on.
"""

import jax
import jax.numpy as jnp
import numpy as np

_REPEATS, _FEWEST_TOKENS, _LONGEST_PERIOD = 3, 64, 512


def periods(cap: int) -> np.ndarray:
    return np.arange(1, max(min(cap // (_REPEATS + 1), _LONGEST_PERIOD), 1) + 1)


def _enough(period_J: np.ndarray) -> np.ndarray:
    return np.maximum(_REPEATS * period_J, _FEWEST_TOKENS)


def follow(
    runs_BJ: jax.Array, window_BW: jax.Array, added_B: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes a round's tokens, and returns the new runs and with which token a loop is complete.

    A run counts the last tokens that each equal the one a period earlier. The window has the J
    tokens before the round, with -1 before the response's start, and then the `added_B` new ones.
    They count from 1, and 0 is for no loop.
    """
    longest = runs_BJ.shape[1]
    period_J = np.arange(1, longest + 1)
    count_N1 = np.arange(1, window_BW.shape[1] - longest + 1)[:, None]
    is_same_BNJ = window_BW[:, longest:, None] == window_BW[:, longest + count_N1 - 1 - period_J]
    runs_BNJ = count_N1 - jax.lax.cummax(jnp.where(is_same_BNJ, -runs_BJ[:, None], count_N1), 1)
    is_loop_BN = (runs_BNJ >= _enough(period_J)).any(-1) & (added_B[:, None] >= count_N1.T)
    last_BJ = runs_BNJ[jnp.arange(len(added_B)), added_B - 1]
    return last_BJ, (is_loop_BN.argmax(1) + 1) * is_loop_BN.any(1)


def ends_in_one(ids_T: np.ndarray) -> bool:
    """Applies the same rule on the host, to a response without its padding."""
    period_J = periods(len(ids_T))
    return any(
        len(ids_T) >= count + period and (ids_T[-count:] == ids_T[-count - period : -period]).all()
        for period, count in zip(period_J, _enough(period_J), strict=True)
    )
