"""The `data.*` settings. docs/data.md explains them."""

import dataclasses

from opd_jax.config.ranges import Count, CountOrZero


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = ""
    template: str = ""
    holdout: CountOrZero = 16
    max_prompt_tokens: Count = 2048
    prompt_key: str = ""
    answer_key: str = ""
    every_turn: bool = False
    strip_instruction: bool = False
    strip_texts: tuple[str, ...] = ()
    english_only: bool = False
    drop_duplicates: bool = False
    skip_broken_rows: bool = False
    privileged_key: str = ""
    response_key: str = ""
