"""Gives problems their tokens, and says how long a prompt may be."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Sequence

from opd_jax import hosts
from opd_jax.data import encoding
from opd_jax.data.problem import Problem
from opd_jax.errors import UserError
from opd_jax.text import turns
from opd_jax.text.chat import ChatFormat
from opd_jax.types import PromptPair, Prompts


@dataclasses.dataclass(frozen=True)
class Example:
    problem: Problem
    student_ids: tuple[int, ...]
    teacher_ids: tuple[int, ...]
    # The data's response, as the text that follows the student's prompt.
    response: str = ""

    @property
    def lengths(self) -> tuple[int, int]:
        return len(self.student_ids), len(self.teacher_ids)

    def fits(self, limits: "Limits") -> bool:
        return len(self.student_ids) <= limits.student and len(self.teacher_ids) <= limits.teacher


@dataclasses.dataclass(frozen=True)
class Limits:
    """A prompt must be within a setting's limit, and within each model's context."""

    student: int
    teacher: int
    # For messages: what a prompt is longer than, and what would make room for it.
    name: str
    fix: str

    @classmethod
    def of(
        cls, limit: int, student: ChatFormat, teacher: ChatFormat, section: str = "data"
    ) -> "Limits":
        name, fix = f"{section}.max_prompt_tokens = {limit}", f"Raise {section}.max_prompt_tokens."
        if short := {c.role: c.context for c in (student, teacher) if c.context <= limit}:
            contexts = [f"the {role}'s context of {n} tokens" for role, n in short.items()]
            is_only_cause = len(short) == len({student.role, teacher.role})
            name = " or ".join(contexts + [name] * (not is_only_cause))
            fix = "Shorten the prompts, or choose a model with a longer context."
        return cls(min(limit, student.context), min(limit, teacher.context), name, fix)


def prompt_pair(examples: Sequence[Example], widths: tuple[int, int], count: int = 0) -> PromptPair:
    """Pads each model's prompts to its width, and adds empty ones up to `count`."""
    return PromptPair(
        Prompts.of([example.student_ids for example in examples], widths[0], count),
        Prompts.of([example.teacher_ids for example in examples], widths[1], count),
    )


def tokenise(
    problems: Sequence[Problem],
    student: ChatFormat,
    teacher: ChatFormat,
    channel: hosts.Channel | None = None,
) -> list[Example]:
    """Tokenises problems. With a `channel`, all hosts call this at once, and each does a share."""
    if not problems:
        return []
    own = list(channel.share(problems)) if channel else problems
    encoding.require_readable(problems, student, teacher)
    for_student, for_teacher = encoding.prompts(student, own), encoding.prompts(teacher, own)
    encoded = list(zip(for_student, for_teacher, strict=True))
    if channel and channel.hosts > 1:
        asked = [
            [p.messages, p.answer, p.privileged, p.response, p.template_kwargs] for p in problems
        ]
        read = hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()
        digests, shares = zip(*channel.all_gather([read, encoded]), strict=True)
        if differing := [host for host, theirs in enumerate(digests) if theirs != digests[0]]:
            raise UserError(
                f"Host {differing[0]} has read other problems than host 0. Give every host the "
                "same files for data.source and eval.sources, such as by putting them on gs://."
            )
        encoded = hosts.interleave(shares)
    return [
        Example(problem, tuple(ours), tuple(theirs), encoding.response(student, problem))
        for problem, (ours, theirs) in zip(problems, encoded, strict=True)
    ]


def digest(examples: Iterable[Example]) -> str:
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(json.dumps([example.student_ids, example.teacher_ids]).encode())
        if (columns := [example.problem.privileged, example.problem.response]) != [None, None]:
            hashed.update(json.dumps(columns).encode())
        # Most templates leave a response as it is, but for a `<think>` that they have opened.
        written = example.problem.response or ""
        if example.response not in (written, turns.LEADING_THINK.sub("", written)):
            hashed.update(json.dumps(example.response).encode())
    return hashed.hexdigest()
