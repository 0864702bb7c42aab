"""A user's hook sees each group's graded responses, and says how the teacher is to score them."""

import copy
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opd_jax.config import schema
from opd_jax.data import attempts, encoding
from opd_jax.data.problem import Problem
from opd_jax.errors import UserError, in_users_code, place_of
from opd_jax.grading import Attempt, Grade
from opd_jax.text.chat import ChatFormat


@dataclasses.dataclass(frozen=True)
class Response:
    """This is one response in a `Group`.

    Attributes:
        text: The decoded text, without its stop token.
        truncated: Whether it was cut off.
        reward: The grader's number, or None. True and False become 1 and 0.
        correct: Whether it is right, or None if ungraded.
        parts: The grader's named numbers.
        feedback: The grader's comment.
    """

    text: str
    truncated: bool = False
    reward: float | None = None
    correct: bool | None = None
    parts: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    feedback: str = ""

    @classmethod
    def _of(cls, text: str, truncated: bool, grade: Grade | None) -> "Response":
        if not grade:
            return cls(text, truncated)
        reward = None if math.isnan(grade.reward) else grade.reward
        return cls(text, truncated, reward, grade.correct, dict(grade.parts), grade.feedback)


@dataclasses.dataclass(frozen=True)
class Group:
    """This is what `responses.hook` gets: a step's responses to one prompt.

    Attributes:
        prompt: The last user message, as the student read it.
        row: The data's row, untouched.
        responses: Each `Response` to it.
        step: The step, counted from 1. It is 0 in a trial on made-up responses before training.
    """

    prompt: str
    row: Mapping[str, Any] = dataclasses.field(hash=False)
    responses: tuple[Response, ...]
    step: int = 1


@dataclasses.dataclass(frozen=True)
class Guidance:
    """This is what `responses.hook` returns for one response.

    Attributes:
        context: Text that only the teacher reads, after the last user message.
        weight: The factor of the response's loss. At 0 the response teaches nothing.
    """

    context: str = ""
    weight: float = 1.0


def responses(
    chat: ChatFormat, written: Sequence[tuple[list[int], bool]], grades: Mapping[int, Grade]
) -> list[Response]:
    return [
        Response._of(chat.response_text(ids, truncated), truncated, grades.get(row))
        for row, (ids, truncated) in enumerate(written)
    ]


def ask(
    hook: Callable[[Group], Any], problem: Problem, given: Sequence[Response], step: int
) -> list[tuple[str, float]]:
    """Returns the context and the weight of each response."""
    with in_users_code(f"The hook {getattr(hook, '__name__', 'of responses.hook')}"):
        returned = hook(Group(problem.asked, copy.deepcopy(problem.row), tuple(given), step))
        found = [*returned] if hasattr(returned, "__iter__") else []
    if len(found) != len(given) or not all(isinstance(own, Guidance) for own in found):
        raise UserError(
            f"The hook {place_of(hook)} must return one opd_jax.Guidance for each of the group's "
            f"{len(given)} responses, but it returned {returned!r:.200}."
        )
    for own in found:
        is_number = isinstance(own.weight, numbers.Real) and math.isfinite(own.weight)
        if not (is_number and isinstance(own.context, str)):
            raise UserError(
                f"The hook {place_of(hook)} returned {own!r:.200}. Give text as the context, and a "
                "finite number as the weight."
            )
    return [(own.context, float(own.weight)) for own in found]


def made_up(chat: ChatFormat, problem: Problem) -> list[Attempt]:
    """Returns a response that may be right, one that is wrong, and one that was cut off."""
    return [
        attempts.made_up(chat, problem, problem.reference or "Here it is."),
        attempts.made_up(chat, problem, "I do not know."),
        attempts.made_up(chat, problem, "Well", truncated=True),
    ]


def try_out(
    settings: schema.Settings,
    problem: Problem,
    grades: Sequence[Grade],
    chats: Sequence[ChatFormat],
) -> None:
    """Calls the hook on made-up responses, so that a mistake in it shows before weights load.

    `grades` are those of `made_up`, or empty if the problem is not graded.
    """
    student, teacher = chats
    trials = [
        Response._of(own.response, own.truncated, grade)
        for own, grade in itertools.zip_longest(made_up(student, problem), grades)
    ]
    if grades and not any(trial.parts for trial in trials):
        # A hook may read parts that only right responses have, and those cannot be made up.
        trials[0] = dataclasses.replace(trials[0], reward=1.0, correct=True)
    size = settings.rollout.group_size
    for group in [*([trial] * size for trial in trials), (trials * size)[:size]]:
        # They are copied, since a hook may tell a response from the others by its identity.
        found = ask(settings.responses.hook, problem, [*map(copy.copy, group)], step=0)
        if any(context for context, _ in found) and encoding.is_rendered(teacher, problem):
            raise encoding.rendered_error(problem, "a hook's context cannot be added to it")
