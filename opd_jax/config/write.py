"""The `write.*` settings."""

import dataclasses

from opd_jax.config.ranges import CountOrZero, Fraction


@dataclasses.dataclass(frozen=True)
class Write:
    max_problems: CountOrZero = 0
    """Answers only the first so many problems. 0 is all."""
    drop_wrong: bool = True
    """Drops responses that the grader does not accept."""
    drop_unfinished: bool = True
    """Drops responses that were cut off. One that is kept is trained on as if it ended there."""
    max_looping: Fraction = 0.3
    """The largest share of a response that may be a loop. 1 keeps all."""
    max_per_problem: CountOrZero = 0
    """Keeps the first so many good responses to a problem. 0 is all."""
