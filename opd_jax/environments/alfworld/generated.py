"""An endless set of generated games."""

import hashlib
import random
import zlib

from opd_jax.environments.alfworld import engine, households, pddl
from opd_jax.environments.alfworld.game import SPLITS, Game
from opd_jax.errors import UserError

_SIZES = {"receptacles": (3, 40), "objects": (2, 80)}
_FINGERPRINT_GAMES = 60


class GeneratedGames:
    """Consecutive seeds take the task types in turn."""

    count = None

    def __init__(self, split: str, kinds: tuple[str, ...], receptacles: int, objects: int) -> None:
        for option, size in (("receptacles", receptacles), ("objects", objects)):
            least, most = _SIZES[option]
            if not isinstance(size, int) or not least <= size <= most:
                raise UserError(
                    f"ALFWorld's option {option} must be a whole number from {least} to {most}, "
                    f"not {size!r}."
                )
        self.kinds = kinds
        self._split = split
        self._size = receptacles, objects

    def game(self, seed: int) -> Game:
        rng = random.Random(f"{self._split} {seed}")
        kind = self.kinds[seed % len(self.kinds)]
        while True:
            household = households.draw(rng, kind, *self._size)
            # A room's content decides its split, so no seed of another split can draw it too.
            if SPLITS[zlib.crc32(repr(household).encode()) % len(SPLITS)] == self._split:
                goal = households.goal_sentence(rng, household)
                origin = f"the generated game of seed {seed}"
                return Game(origin, kind, goal, pddl.problem(household), *engine.packaged_rules())

    @property
    def fingerprint(self) -> str:
        games = [self.game(seed) for seed in range(_FINGERPRINT_GAMES)]
        return hashlib.sha256(repr(games).encode()).hexdigest()
