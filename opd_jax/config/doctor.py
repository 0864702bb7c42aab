"""The `doctor.*` settings. docs/doctor.md explains them."""

import dataclasses

from opd_jax.config.ranges import Count, CountOrZero


@dataclasses.dataclass(frozen=True)
class Doctor:
    problems: Count = 32
    samples: Count = 2
    max_new_tokens: CountOrZero = 0
    turns: Count = 3
    prefixes: bool = True
    static_only: bool = False
