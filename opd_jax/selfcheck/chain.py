"""A model can write responses of chosen lengths through the real sampler, at its real cost.

Its layers add nothing to the embedding, which names a state of a Markov chain, and its head holds
the transitions. `planning/lengths.py` has the distributions.
"""

from typing import NamedTuple

import numpy as np

from opd_jax.planning.lengths import CAP, WORKLOADS

# A prompt has to end in one of these ids, as text does that ends in a single byte.
START_IDS = 256
_START, _LOOP = 3, 4
_NEVER = -30.0


class Weights(NamedTuple):
    """These are the first columns of the two tables, whose others are 0. The last id stops."""

    embedding_VS: np.ndarray
    head_VS: np.ndarray


def weights(workload: str, cap: int, vocabulary: int, width: int) -> Weights:
    """The model also needs a final norm of ones, and zeros for `o_proj` and `down_proj`."""
    lengths, stop = WORKLOADS[workload], vocabulary - 1
    pools = np.array_split(np.arange(START_IDS + 1, stop), 3)
    state_V = np.full(vocabulary, _START)
    logits_VS = np.full((vocabulary, _LOOP + 1), _NEVER)

    def branch(state: int, usual: np.ndarray, rare: int, chance: float) -> None:
        """The usual tokens tie and the rare one outweighs each, so top-p cuts none of them."""
        assert chance * len(usual) > 1, "The vocabulary is too small for these lengths."
        logits_VS[usual, state] = 0
        logits_VS[rare, state] = np.log(len(usual) * chance / (1 - chance))

    exits = pools[1][0], pools[2][0], stop
    for stage, (pool, mean) in enumerate(zip(pools, lengths.stage_means, strict=True)):
        state_V[pool] = stage
        branch(stage, pool, exits[stage], CAP / (mean * cap))
    branch(_START, pools[0], START_IDS, lengths.loop_share)
    state_V[START_IDS], logits_VS[START_IDS, _LOOP] = _LOOP, 0
    # The final norm makes the embedding's 1 the root of the width.
    return Weights(np.eye(_LOOP + 1)[state_V], logits_VS / np.sqrt(width))
