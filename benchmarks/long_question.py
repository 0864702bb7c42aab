"""An environment of one turn with a long prompt."""

from opd_jax.environments import Observation
from opd_jax.environments.protocol import Situation

# A digit is a token. With the chat template they make 1,024.
DIGITS = 1011


class LongQuestion:
    def reset(self, seed: int) -> Observation:
        return Observation(f"{seed:0{DIGITS}}")

    def step(self, action: str) -> Observation:
        return Observation("", done=True)

    def prompt(self, situation: Situation) -> str:
        return situation.observation
