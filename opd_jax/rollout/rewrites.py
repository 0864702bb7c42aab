"""TRD's prompts, in which the teacher reads a problem and the student's draft."""

import dataclasses
import re

from opd_jax.config import schema
from opd_jax.tasks.examples import Example
from opd_jax.tasks.problem import last_user_turn
from opd_jax.text.chat import ChatFormat
from opd_jax.text.quoting import Quoter

_PLACES = re.compile(r"\{problem\}|\{draft\}")
# Text can take more tokens where it meets other text.
_SPARE_TOKENS = 8


def prompt_cap(
    settings: schema.Settings, longest_prompt: int, teacher: ChatFormat | None = None
) -> int:
    """Room for the template, the teacher's longest prompt, and a draft at the cap.

    Without the `teacher`'s tokenizer, each of the template's bytes counts as a token.
    """
    template = settings.responses.rewrite_template
    problems, drafts = template.count("{problem}"), template.count("{draft}")
    own = _SPARE_TOKENS + len(
        teacher.tokenizer.tokenize(template) if teacher else template.encode()
    )
    return own + problems * longest_prompt + drafts * settings.rollout.max_new_tokens


class Rewriter:
    def __init__(self, student: ChatFormat, teacher: ChatFormat, template: str, cap: int) -> None:
        self._teacher, self._template, self.cap = teacher, template, cap
        self._as_plain_text = Quoter([student.tokenizer, teacher.tokenizer])

    def __call__(self, example: Example, draft: str) -> Example:
        """With the teacher's rewriting prompt. The student's stays as it is."""
        draft = self._as_plain_text(draft)
        # Text can have more tokens than it was sampled in, such as with broken characters.
        while len(ids := self._encode(example, draft)) > self.cap and draft:
            draft = draft[: len(draft) * 15 // 16]
        return dataclasses.replace(example, teacher_ids=tuple(ids))

    def _encode(self, example: Example, draft: str) -> list[int]:
        messages = self._teacher.templated(example.problem.messages, example.problem.privileged)
        asked = messages[last_user_turn(messages)]
        texts = {"{problem}": asked["content"], "{draft}": draft}
        asked["content"] = _PLACES.sub(lambda place: texts[place[0]], self._template)
        return self._teacher.encode_as_is([messages])[0]
