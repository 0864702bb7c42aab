"""A task in an environment draws games where another draws prompts."""

import dataclasses

import numpy as np

from opd_jax.config import schema
from opd_jax.data import overlap
from opd_jax.environments import Description

# Seeds below this are evaluation's.
_FIRST_TRAINING_SEED = 2**20
_SEED_STREAM = 2


def training_seeds(
    seed: int, step: int, games: int, group_size: int, heldout: int = 0, total: int = 1
) -> list[int]:
    """Draws a seed for each episode of a step. The episodes of a group play the same game.

    Of a finite set with `total` games, the first `heldout` are never drawn.
    """
    generator = np.random.default_rng([seed, _SEED_STREAM, step])
    drawn = generator.integers(_FIRST_TRAINING_SEED, 2**31, games)
    while (is_held := drawn % total < heldout).any():
        drawn[is_held] = generator.integers(_FIRST_TRAINING_SEED, 2**31, is_held.sum())
    return np.repeat(drawn, group_size).tolist()


@dataclasses.dataclass(frozen=True)
class GameSet:
    """It answers to the same names as a `PromptSet`."""

    description: Description
    # Empty unless the environment has a finite set of games.
    key: str
    seed: int
    sampling: schema.Sampling
    # Both are the limit on a prompt's length.
    longest: tuple[int, int]
    heldout_games: int = 0

    # No prompt is held out or left out.
    heldout = ()
    heldout_keys = left_out_keys = among = overlap.Keys()
    holdout_seed = offset = 0

    def for_step(self, step: int) -> list[int]:
        shape, total = (self.sampling.prompts, self.sampling.group_size), self.description.games
        return training_seeds(self.seed, step, *shape, self.heldout_games, total or 1)

    def at(self, places: range) -> list[int]:
        """Returns the episodes' seeds for a stretch of the games that the steps draw."""
        size, group = self.sampling.prompts, self.sampling.group_size
        by_step = {step: self.for_step(step + 1) for step in {place // size for place in places}}
        games = [by_step[place // size][place % size * group] for place in places]
        return np.repeat(games, group).tolist()

    def digest(self) -> str:
        return self.description.digest

    def metrics(self, step: int) -> dict[str, int]:
        return {"data/left_out_games": self.heldout_games} if step == 1 else {}

    def __str__(self) -> str:
        return f"in {self.description.name}"
