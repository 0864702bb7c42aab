"""The `doctor.*` settings."""

import dataclasses

from opd_jax.config.ranges import Count, CountOrZero


@dataclasses.dataclass(frozen=True)
class Doctor:
    problems: Count = 32
    """Training problems that [`doctor`](doctor.md) samples. In an environment, episodes, and at
    most a step's."""
    samples: Count = 2
    """Responses a problem from each model. With a reward it takes `rollout.group_size`, and with
    greedy decoding 1."""
    max_new_tokens: CountOrZero = 0
    """A lower cap, for a quicker check. 0 follows `rollout.max_new_tokens`."""
    turns: Count = 3
    """Turns of each episode."""
    prefixes: bool = True
    """Has the teacher continue the student's responses, which takes three more rounds of
    sampling."""
    static_only: bool = False
    """Runs only the checks that need no weights."""
