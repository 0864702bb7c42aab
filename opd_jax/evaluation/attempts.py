"""Which problems are graded, and what a grader reads of a response."""

import hashlib
import inspect
import json
import marshal
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from opd_jax.config import schema
from opd_jax.data import encoding
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem, last_user_turn
from opd_jax.grading import Attempt
from opd_jax.text.chat import ChatFormat
from opd_jax.types import Rollout

Coverage = Literal["none", "with references", "all"]

# The number goes up with any change of verdicts, so that stored scores are not taken for new ones.
BUILT_IN = "built-in 2"

# A reference of more words than this is a reply, and not a final answer.
_PROSE_WORDS = 12


def coverage(problems: Sequence[Problem], settings: schema.Eval) -> Coverage:
    """Which of a source's problems are graded."""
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


def of_rollout(
    chat: ChatFormat, examples: Sequence[Example], rollout: Rollout, covered: Coverage
) -> dict[tuple[int, ...], Attempt]:
    """By prompt and sample, for the problems that can be graded. The rollout is on the host."""
    return {
        row: attempt(
            chat,
            examples[row[0]].problem,
            rollout.ids_PGT[row][:length].tolist(),
            bool(rollout.truncated_PG[row]),
        )
        for row, length in np.ndenumerate(rollout.lengths_PG)
        if is_covered(examples[row[0]].problem, covered)
    }


def references(problems: Iterable[Problem], grader: Any) -> Iterator[Any]:
    """Yields what the grader reads of each problem, besides its prompt."""
    reads_rows = grader is not None and re.search(rb"\brow\b", _code(grader))
    for problem in problems:
        if reads_rows:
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
    """Returns its name, and a digest of its own code."""
    if grader is None:
        return BUILT_IN
    name = getattr(grader, "__name__", type(grader).__name__)
    return f"{name} {hashlib.sha256(_code(grader)).hexdigest()[:8]}"


def _code(grader: Any) -> bytes:
    try:
        return inspect.getsource(grader).encode()
    except (OSError, TypeError):
        compiled = getattr(grader, "__code__", None)
        return marshal.dumps(
            compiled and (compiled.co_code, compiled.co_consts, compiled.co_names), 2
        )
