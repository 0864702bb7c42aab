"""A problem, and the template that wraps its text."""

import dataclasses
import re
from typing import Any

from opd_jax.config.validation import PLACEHOLDERS

_PLACEHOLDER = re.compile("|".join(map(re.escape, PLACEHOLDERS)))


@dataclasses.dataclass(frozen=True)
class Problem:
    messages: tuple[dict[str, Any], ...]
    answer: str | None = None

    @classmethod
    def from_text(cls, text: str, answer: str | None = None) -> "Problem":
        return cls(({"role": "user", "content": text},), answer)

    def with_template(self, template: str) -> "Problem":
        """Wraps the last user message. Other braces, as in `\\boxed{}`, stay as they are."""
        if not template:
            return self
        messages = list(self.messages)
        last = max(i for i, message in enumerate(messages) if message["role"] == "user")
        text = messages[last]["content"]
        messages[last] = messages[last] | {"content": _PLACEHOLDER.sub(lambda _: text, template)}
        return Problem(tuple(messages), self.answer)
