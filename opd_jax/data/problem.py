"""Defines a problem, and wraps its text in templates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from opd_jax.config import templates

Message = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    # A last message from the assistant is the start of a reply, which the model continues.
    messages: tuple[Message, ...]
    # The final reference answer. Where no final answer is marked, the whole reference.
    answer: str | None = None
    # The last user message as it was before any template, once one has been applied.
    untemplated: str | None = dataclasses.field(default=None, compare=False, repr=False)
    # Text that only the teacher may read.
    privileged: str | None = None
    # A response that the data brings, to be trained on.
    response: str | None = None
    # The reference as the data has it, with no final answer taken out.
    reference: str | None = dataclasses.field(default=None, compare=False, repr=False)
    # The data's row, untouched.
    row: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    # The response's `reasoning_content` and `tool_calls`, if it has them.
    response_extras: Mapping[str, Any] | None = None
    # The row's own arguments to the chat template, `tools` among them.
    template_kwargs: Mapping[str, Any] | None = None
    # By place, what the row gives `data.template`, and what it gives `teacher.template`.
    fields: Mapping[str, str] | None = dataclasses.field(default=None, compare=False, repr=False)
    privileged_fields: Mapping[str, str] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def from_text(cls, text: str, answer: str | None = None) -> "Problem":
        return cls(({"role": "user", "content": text},), answer, reference=answer)

    @property
    def text(self) -> str:
        """Returns the problem's own text: the last user message, without the template."""
        return self.untemplated or self.asked

    @property
    def asked(self) -> str:
        """Returns the last user message, as a model reads it."""
        return self.messages[last_user_turn(self.messages)]["content"]

    @property
    def started_reply(self) -> str:
        return self.messages[-1]["content"] if self.messages[-1]["role"] == "assistant" else ""

    def with_template(self, template: str) -> "Problem":
        """Wraps the last user message. Other braces, as in `\\boxed{}`, stay as they are."""
        if not template:
            return self
        return self.asking(templates.fill(template, self.asked, self.fields or {}))

    def for_teacher(self, template: str) -> "Problem":
        """Wraps it in `teacher.template`, unless that needs privileged text and there is none."""
        if self.privileged is None:
            has_all = template and set(templates.names(template)) <= set(templates.PROBLEM)
            return self.asking(templates.fill(template, self.asked, {})) if has_all else self
        fields = {templates.PRIVILEGED: self.privileged, **(self.privileged_fields or {})}
        return self.asking(templates.fill(template, self.asked, fields)) if template else self

    def asking(self, text: str) -> "Problem":
        """Returns the problem with another last user message."""
        messages, last = list(self.messages), last_user_turn(self.messages)
        messages[last] = messages[last] | {"content": text}
        return dataclasses.replace(self, messages=tuple(messages), untemplated=self.text)


def last_user_turn(messages: Sequence[Message]) -> int:
    if messages[-1]["role"] == "user":
        return len(messages) - 1
    return max(i for i, message in enumerate(messages) if message["role"] == "user")
