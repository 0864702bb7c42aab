"""TRD's prompts, in which the teacher reads a problem and the student's draft."""

import dataclasses

from opd_jax.config import schema, templates
from opd_jax.data import encoding
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.text.chat import ChatFormat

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
    def __init__(self, teacher: ChatFormat, template: str, cap: int) -> None:
        self._teacher, self._template, self.cap = teacher, template, cap

    def __call__(self, example: Example, draft: str) -> Example:
        """With the teacher's rewriting prompt. The student's stays as it is."""
        if encoding.is_rendered(self._teacher, example.problem):
            raise encoding.rendered_error(example.problem, "a draft cannot be added to it")
        # Text can have more tokens than it was sampled in, such as with broken characters.
        while len(ids := self._encode(example.problem, draft)) > self.cap and draft:
            draft = draft[: len(draft) * 15 // 16]
        return dataclasses.replace(example, teacher_ids=tuple(ids))

    def _encode(self, problem: Problem, draft: str) -> list[int]:
        problem = problem.for_teacher(self._teacher.wrapping)
        problem = problem.asking(templates.fill(self._template, problem.asked, {"draft": draft}))
        return self._teacher.encode([problem.messages], problem.template_kwargs)[0]
