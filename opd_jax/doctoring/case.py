"""A case is one task of one stage as `doctor` looks at it, and specimens are its responses."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opd_jax.config import schema
from opd_jax.data import attempts
from opd_jax.data.examples import Example
from opd_jax.data.prompt_set import PromptSet
from opd_jax.grading import Grade
from opd_jax.models.pair import Member
from opd_jax.objectives import recipe
from opd_jax.ops import chunks
from opd_jax.setup.task import Task
from opd_jax.text import vocabulary


@dataclasses.dataclass(eq=False)
class Specimen:
    """This is one response, with all that `doctor` has found out about it."""

    # The problem's or the episode's.
    number: int
    example: Example
    ids: list[int]
    truncated: bool
    text: str
    grade: Grade | None = None
    # By name, an array with an entry for each token. `scoring.py` lists them.
    scores: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # For a turn: whether the environment accepted its action.
    is_valid: bool | None = None
    # What the sampler computed for the tokens that it drew.
    sampler_logprobs_T: np.ndarray | None = None


@dataclasses.dataclass
class Gathered:
    # By writer. The teacher's are in its own ids, unless the student trains on them.
    by_writer: dict[str, list[Specimen]] = dataclasses.field(default_factory=dict)
    # The teacher's endings of the student's responses, by the share that it was given.
    continued: dict[float, list[Specimen]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Case:
    task: Task
    stage: str = ""
    checks_memory: bool = True

    @property
    def settings(self) -> schema.Settings:
        return self.task.settings

    @property
    def student(self) -> Member:
        return self.task.pair.student

    @property
    def teacher(self) -> Member:
        return self.task.pair.teacher

    @property
    def is_environment(self) -> bool:
        return bool(self.settings.environment.name)

    @property
    def objective(self) -> recipe.Recipe:
        return self.task.method.spec.objective

    @property
    def has_teacher(self) -> bool:
        """Says whether a teacher scores or writes. A config can name one that does neither."""
        return self.objective.needs_teacher or "teacher" in self.task.method.samplers

    @property
    def members(self) -> tuple[Member, ...]:
        """These are the models that the task runs."""
        return (self.student, self.teacher) if self.has_teacher else (self.student,)

    @property
    def has_rewards(self) -> bool:
        return self.objective.needs_rewards

    @property
    def shares_weights(self) -> bool:
        return self.teacher.source.place == self.student.source.place

    @property
    def scored_writer(self) -> str:
        """The models are compared on its responses. It is the student, if any of those train."""
        return self.task.method.sources[-1].writer

    @property
    def is_on_policy(self) -> bool:
        return self.task.method.sources[-1].is_on_policy

    @property
    def wants_prefixes(self) -> bool:
        """Prefixes matter only where the loss has the teacher read the student."""
        reads = self.objective.needs_teacher and self.is_on_policy
        return reads and self.settings.doctor.prefixes

    @property
    def cap(self) -> int:
        own = self.settings.rollout.max_new_tokens
        return min(self.settings.doctor.max_new_tokens or own, own)

    @property
    def has_lower_cap(self) -> bool:
        return self.cap < self.settings.rollout.max_new_tokens

    @property
    def samples(self) -> int:
        """A reward is relative to its group, so that keeps its size. Greedy samples are alike."""
        rollout = self.settings.rollout
        if self.has_rewards:
            return rollout.group_size
        return self.settings.doctor.samples if rollout.temperature else 1

    def sampling(self, prompts: int, samples: int) -> schema.Sampling:
        """Returns the run's with doctor's cap, in even waves that are no larger than a step."""
        rollout = self.settings.rollout
        wave = chunks.even_size(prompts, rollout.rows // samples)
        return dataclasses.replace(
            rollout, prompts=wave, group_size=samples, max_new_tokens=self.cap
        )

    @functools.cached_property
    def examples(self) -> list[Example]:
        """Returns the first problems that training sees, each once. An environment has none."""
        if not isinstance(prompts := self.task.data, PromptSet):
            return []
        wanted = min(self.settings.doctor.problems, len(prompts.training))
        steps = range(1, -(-wanted // self.settings.rollout.prompts) + 1)
        drawn = [example for step in steps for example in prompts.for_step(step)]
        return list({(e.student_ids, e.response): e for e in drawn}.values())[:wanted]

    @functools.cached_property
    def graded(self) -> attempts.Coverage:
        return attempts.coverage([e.problem for e in self.examples], self.settings.eval)

    @functools.cached_property
    def tokens(self) -> vocabulary.Vocabulary:
        return vocabulary.token_bytes(self.student.chat.tokenizer)

    @functools.cached_property
    def teacher_tokens(self) -> vocabulary.Vocabulary:
        return vocabulary.token_bytes(self.teacher.chat.tokenizer)

    def longer_cap(self, wanted: int = 0) -> dict[str, Any]:
        """Returns the fix that raises the cap, by default twofold, as far as the contexts go."""
        own = self.settings.rollout.max_new_tokens
        rooms = [
            member.architecture.context - longest
            for member, longest in zip(self.members, self.task.longest_prompts, strict=False)
        ]
        cap = min(wanted or 2 * own, *rooms)
        return {"rollout.max_new_tokens": cap} if cap > own else {}


def token_text(tokens: vocabulary.Vocabulary, token_id: int) -> str:
    meaning = tokens[token_id] if 0 <= token_id < len(tokens) else None
    return f"[{token_id}]" if meaning is None else meaning.decode(errors="backslashreplace")


def joined(responses: Sequence[Specimen], name: str, where: str = "is_trained") -> np.ndarray:
    """Returns one score, at every position that `where` marks."""
    return np.concatenate([r.scores[name][r.scores[where]] for r in responses])
