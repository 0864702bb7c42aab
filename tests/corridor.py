"""An environment that a random model can play: most texts are moves, and episodes vary."""

import os

from opd_jax.environments import Observation


class Corridor:
    kinds = ("short", "long")

    def __init__(self, crash_at=-1, padding=0):
        self.crash_at, self.padding = crash_at, padding

    def reset(self, seed):
        self.left = 1 + 2 * (seed % 2)
        return Observation(f"{self.left} to go", goal="Walk.", kind=self.kinds[seed % 2])

    def parse(self, response):
        return "walk" if sum(response.encode()) % 3 else None

    def step(self, action):
        if action != "walk":
            return Observation("Stuck.", valid=False)
        self.left -= 1
        if self.left == self.crash_at:
            os._exit(1)
        return Observation(f"{self.left} to go" + "." * self.padding, success=not self.left)

    def prompt(self, situation):
        past = "".join(f"<{seen}>" for seen, _ in situation.history)
        return f"{past}{situation.steps}: {situation.observation}"


class Broken(Corridor):
    def reset(self, seed):
        return self.typo
