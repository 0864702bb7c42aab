"""The `write.*` settings. docs/data.md explains them."""

import dataclasses

from opd_jax.config.ranges import CountOrZero, Fraction


@dataclasses.dataclass(frozen=True)
class Write:
    max_problems: CountOrZero = 0
    drop_wrong: bool = True
    drop_unfinished: bool = True
    max_looping: Fraction = 0.3
    max_per_problem: CountOrZero = 0
