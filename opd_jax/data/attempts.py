"""Responses become attempts here, which the hosts grade together."""

import dataclasses
import functools
import hashlib
import inspect
import json
import logging
import marshal
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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

# The number goes up with any change of verdicts, so that stored scores are not taken for new ones.
BUILT_IN = "built-in 2"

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


def reads_rows(grader: Any) -> bool:
    if isinstance(grader, functools.partial):
        parts = grader.func, *grader.args, *grader.keywords.values()
        return any(map(reads_rows, filter(callable, parts)))
    return grader is not None and bool(re.search(rb"\brow\b", _code(grader)))


def references(problems: Iterable[Problem], grader: Any) -> Iterator[Any]:
    """Yields what the grader reads of each problem, besides its prompt."""
    with_rows = reads_rows(grader)
    for problem in problems:
        if with_rows:
            yield [problem.answer, repr(problem.row)]
        elif grader is not None and problem.reference not in (None, problem.answer):
            yield [problem.answer, problem.reference]
        else:
            yield problem.answer


def references_digest(problems: Iterable[Problem], grader: Any) -> str:
    hashed = hashlib.sha256()
    for reference in references(problems, grader):
        hashed.update(json.dumps(reference).encode())
    return hashed.hexdigest()


def grader_label(grader: Any) -> str:
    """Returns a grader's or a hook's name, and digests of its own code and bound arguments."""
    if grader is None:
        return BUILT_IN
    if isinstance(grader, functools.partial):
        return f"{grader_label(grader.func)} {_digest_of_values((grader.args, grader.keywords))}"
    if hasattr(grader, "__name__"):
        return f"{grader.__name__} {_short_digest(_code(grader))}"
    # Other attributes than a dataclass's fields may be caches or counts, which change as it runs.
    fields = _steady(grader) if dataclasses.is_dataclass(grader) else ()
    return f"{type(grader).__name__} {_short_digest(_code(grader))} {_digest_of_values(fields)}"


def _digest_of_values(values: Any) -> str:
    return _short_digest(re.sub(r" at 0x\w+", "", repr(_steady(values))).encode())


def _steady(value: Any) -> Any:
    """Returns what prints alike in every process, which a set does not, and shows any code."""
    if isinstance(value, set | frozenset):
        return sorted(repr(_steady(item)) for item in value)
    if isinstance(value, dict):
        return {key: _steady(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_steady, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field that is no argument may not be set yet, or may change as a hook runs.
        given = (own for own in dataclasses.fields(value) if own.init and own.repr)
        return [_steady(getattr(value, own.name)) for own in given]
    is_function = inspect.isfunction(value) or isinstance(value, functools.partial)
    return grader_label(value) if is_function else value


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _code(grader: Any) -> bytes:
    """Returns a function's text, or that of a callable object's class."""
    is_object = not hasattr(grader, "__name__")
    try:
        return inspect.getsource(type(grader) if is_object else grader).encode()
    except (OSError, TypeError):
        compiled = getattr(type(grader).__call__ if is_object else grader, "__code__", None)
        return marshal.dumps(
            compiled and (compiled.co_code, compiled.co_consts, compiled.co_names), 2
        )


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
