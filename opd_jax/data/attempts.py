"""Responses become attempts here, which the hosts grade together."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data import encoding
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem, last_user_turn
from opd_jax.grading import Attempt, Grade, GraderPool, rewards
from opd_jax.grading.attempt import UnreadResponse
from opd_jax.text.chat import ChatFormat
from opd_jax.types import Rows

_log = logging.getLogger(__name__)

Coverage = Literal["none", "with references", "all"]
# By row.
Grades = dict[int, Grade]

# A reference of more words than this is a reply, and not a final answer.
_PROSE_WORDS = 12
_MADE_UP_RESPONSE = "This is a made-up response"
_OF_OWN_GRADERS = ("reward", "parts", "feedback")


def coverage(problems: Sequence[Problem], settings: schema.Eval) -> Coverage:
    """Says which of a source's problems are graded."""
    references = [problem.answer for problem in problems if problem.answer is not None]
    if settings.grade is False:
        return "none"
    if settings.grader is not None:
        return "with references" if references else "all"
    prose = sum(sum(map(str.isalpha, text.split())) > _PROSE_WORDS for text in references)
    return "none" if settings.grade is None and 2 * prose > len(references) else "with references"


def is_covered(problem: Problem, covered: Coverage) -> bool:
    return covered == "all" or (covered == "with references" and problem.answer is not None)


def attempt(chat: ChatFormat, problem: Problem, ids: Sequence[int], truncated: bool) -> Attempt:
    first, asked = problem.messages[0], problem.messages[last_user_turn(problem.messages)]
    # The form of the answer is often asked for in the system message.
    system = chat.settings.system_prompt or (first["content"] if first["role"] == "system" else "")
    return Attempt(
        prompt=f"{system}\n\n{asked['content']}" if system else asked["content"],
        response=problem.started_reply + chat.decode(ids if truncated else ids[:-1]),
        reference=problem.reference or problem.answer or "",
        truncated=truncated,
        thinking=encoding.starts_thinking(chat, problem),
        answer=problem.answer or "",
        row=problem.row,
    )


def made_up(chat: ChatFormat, problem: Problem, response: str, truncated: bool = False) -> Attempt:
    empty = attempt(chat, problem, (), truncated)
    return dataclasses.replace(empty, response=problem.started_reply + response, thinking=False)


def try_grader(
    settings: schema.Eval,
    chat: ChatFormat,
    sources: Iterable[tuple[Iterable[Problem], Coverage]],
    others: Sequence[Attempt] = (),
) -> list[Grade] | None:
    """Has a user's grader grade a made-up response to each source's first problem.

    It returns the grades of `others`, or None if the grader cannot read those.
    """
    with GraderPool(settings.grader, settings.grade_seconds, workers=1) as graders:
        for problems, covered in sources:
            if settings.grader is None or covered == "none":
                continue
            if first := next((own for own in problems if is_covered(own, covered)), None):
                try:
                    graders.submit([made_up(chat, first, _MADE_UP_RESPONSE)]).result()
                except UnreadResponse as error:
                    _log.warning(
                        "%s If a model writes such a response, the command will stop.", error
                    )
        try:
            return graders.submit(others).result()
        except UnreadResponse:
            return None


def saved(grade: Grade, grader: Any) -> dict[str, Any]:
    """Returns a grade as an evaluation saves it. The built-in grader's reward is its `correct`."""
    fields = dataclasses.asdict(grade)
    return {k: v for k, v in fields.items() if grader is not None or k not in _OF_OWN_GRADERS}


def forget_grade(row: dict[str, Any]) -> None:
    """Makes a saved response ungraded, whichever grader it had."""
    row |= {"correct": None, "extracted": None, "status": None}
    for name in _OF_OWN_GRADERS:
        row.pop(name, None)


def grade_rows(
    graders: GraderPool,
    chat: ChatFormat,
    covered: Coverage,
    channel: hosts.Channel,
    examples: Sequence[Example],
    rows: Rows,
) -> Grades:
    """Waits for the grades of the rows that can be graded. `examples` has one for each row."""
    submitted = {
        row: attempt(chat, example.problem, *response)
        for row, (example, response) in enumerate(zip(examples, rows.responses(), strict=True))
        if is_covered(example.problem, covered)
    }
    return by_row(graders, submitted, channel)


class SharedGrades:
    """Every host has every response, and starts grading its share at once, in the background."""

    def __init__(
        self, graders: GraderPool, attempts: Sequence[Attempt], channel: hosts.Channel
    ) -> None:
        self._own, self._channel = graders.submit(channel.share(attempts)), channel

    def check(self) -> None:
        """Raises what has gone wrong so far."""
        if self._own.done():
            self._own.result()

    def result(self) -> list[Grade]:
        """Returns all the grades, in order. Every host must ask for them."""
        own = [dataclasses.astuple(grade) for grade in self._own.result()]
        return [Grade(*grade) for grade in hosts.interleave(self._channel.all_gather(own))]


def by_row(graders: GraderPool, attempts: Mapping[int, Attempt], channel: hosts.Channel) -> Grades:
    grades = SharedGrades(graders, list(attempts.values()), channel).result()
    return dict(zip(attempts, rewards.settled(grades), strict=True))
