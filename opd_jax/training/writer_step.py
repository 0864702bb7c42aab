"""A step whose responses pass through the host: to be graded, rewritten, or read from the data."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax import hosts, sharding
from opd_jax.data.examples import Example
from opd_jax.data.prompt_set import pad
from opd_jax.evaluation import attempts, shared_grading
from opd_jax.grading import GraderPool
from opd_jax.objectives import advantages
from opd_jax.sampling import fixed, rewrites, sampler
from opd_jax.setup import devices
from opd_jax.setup.task import Setup
from opd_jax.step import program, roles, turns, writing
from opd_jax.step.optimizer import TrainState
from opd_jax.text import masks
from opd_jax.training.compiling import ByShape, Learner
from opd_jax.types import DecodeCounts, PromptPair, Rollout, Sampled

_log = logging.getLogger(__name__)


class Models(NamedTuple):
    state: TrainState
    frozen: roles.Frozen
    tables: masks.TokenTables


class Written(NamedTuple):
    """A step's responses, on the host."""

    writer: str
    # One for each prompt of the rollout.
    examples: list[Example]
    rollout: Rollout
    decoded: DecodeCounts
    drafts: Sequence[str] = ()
    # By prompt and sample, if they were needed for rewards.
    grades: shared_grading.Grades | None = None
    rewards_PG: np.ndarray | None = None


class WriterStep:
    """`write`, then `learn`. It keeps no state between steps."""

    def __init__(
        self, setup: Setup, models: Models, inputs: program.StepInputs, graders: GraderPool | None
    ) -> None:
        settings, mesh, dtype, pair = setup.settings, setup.mesh, setup.dtype, setup.pair
        self._setup, self._graders, self._has_cut = setup, graders, False
        self._learner = Learner(setup)
        self._student = ByShape(setup, writing.jit_student(settings, mesh, dtype))
        self._teacher = ByShape(setup, writing.jit_teacher(settings, mesh, dtype))
        self._teacher_tables = models.tables
        if pair.tables.translation and writing.teacher_samples(settings):
            self._teacher_tables = devices.own_tables(pair.teacher, mesh)
        self._rewriter = rewrites.Rewriter(
            pair.teacher.chat,
            settings.responses.rewrite_template,
            rewrites.prompt_cap(settings, setup.prompts.longest[1], pair.teacher.chat),
        )
        self._compile(models, inputs)

    def write(
        self, models: Models, inputs: program.StepInputs, examples: list[Example], task_step: int
    ) -> Written:
        settings, pair = self._setup.settings, self._setup.pair
        writer = writing.writer_at(settings.responses, task_step)
        if writer == "data":
            return Written(writer, examples, self.of_data(examples), DecodeCounts())
        if writer == "teacher":
            return Written(writer, examples, *self._by_teacher(models, inputs, examples, writer))

        rollout, counts = jax.device_get(self._student(models.state.student, models.tables, inputs))
        if writing.has_rewards(settings):
            return self._rewarded(examples, rollout, counts)
        if not settings.has_prompt_per_row:
            return Written(writer, examples, rollout, counts)
        examples = [example for example in examples for _ in range(settings.rollout.group_size)]
        if writer == "student":
            by_row = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), rollout)
            return Written(writer, examples, by_row, counts)
        drafts = [pair.student.chat.response_text(*row) for row in fixed.responses(rollout)]
        examples = list(map(self._rewriter, examples, drafts))
        rewritten, more = self._by_teacher(models, inputs, examples, writer)
        return Written(writer, examples, rewritten, counts.plus(more), drafts)

    def learn(
        self, models: Models, inputs: program.StepInputs, written: Written
    ) -> tuple[TrainState, program.StepOutputs]:
        prompts = self._prompts(written.examples, written.writer)
        state, outputs = self._learner(
            *models, self._with_prompts(inputs, prompts), written.rollout
        )
        return state, outputs._replace(decoded=written.decoded)

    def of_data(self, examples: Sequence[Example]) -> Rollout:
        pair, cap = self._setup.pair, self._setup.settings.rollout.max_new_tokens
        responses = pair.student.chat.encode_turns([e.response for e in examples], pair.stop_ids)
        rollout = fixed.as_rollout(responses, 1, cap, pair.stop_ids)
        if rollout.truncated_PG.any() and not self._has_cut:
            self._has_cut = True
            _log.warning(
                "Some of the data's responses are longer than rollout.max_new_tokens = %d. They "
                "are cut there, with no stop token, and counted in rollout/truncated.",
                cap,
            )
        return rollout

    def _encoded(self, texts: Sequence[str], group: int, cut: Sequence[bool]) -> Rollout:
        """`cut` marks the texts that had not ended."""
        pair, cap = self._setup.pair, self._setup.settings.rollout.max_new_tokens
        responses = pair.student.chat.encode_responses(texts, pair.stop_ids)
        for ids, is_cut in zip(responses, cut, strict=True):
            if is_cut and len(ids) > 1:
                ids.pop()
        return fixed.as_rollout(responses, group, cap, pair.stop_ids)

    def _by_teacher(
        self, models: Models, inputs: program.StepInputs, examples: list[Example], writer: str
    ) -> Sampled:
        pair, sampling = self._setup.pair, writing.teacher_sampling(self._setup.settings)
        prompts = self._prompts(examples, writer).teacher
        waves = [
            jax.device_get(self._teacher(*self._wave(models, inputs, prompts, first)))
            for first in range(0, len(examples), sampling.prompts)
        ]
        rollouts, by_wave = zip(*waves, strict=True)
        rollout = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(examples)], *rollouts)
        sampler.require_finite(rollout, "teacher's")
        rollout = rollout._replace(logprobs_PGT=None, entropy_PGT=None)
        counts = functools.reduce(DecodeCounts.plus, by_wave)
        if not pair.tables.translation:
            return Sampled(rollout, counts)
        rows = fixed.responses(rollout)
        texts = [pair.teacher.chat.response_text(*row) for row in rows]
        cut = [truncated for _, truncated in rows]
        return Sampled(self._encoded(texts, sampling.group_size, cut), counts)

    def _wave(
        self, models: Models, inputs: program.StepInputs, prompts: Any, first: int
    ) -> tuple[Any, ...]:
        """The arguments of `program.write_as_teacher`."""
        rows_P = first + np.arange(writing.teacher_sampling(self._setup.settings).prompts)
        wave = jax.tree.map(lambda x_P: x_P.take(rows_P, axis=0, mode="clip"), prompts)
        numbers_P = np.where(rows_P < len(prompts.lengths_P), rows_P, -1).astype(np.int32)
        placed = sharding.replicate((wave, numbers_P), self._setup.mesh)
        return models.state, models.frozen, self._teacher_tables, *placed, inputs.seed, inputs.step

    def _rewarded(self, examples: list[Example], rollout: Rollout, counts: DecodeCounts) -> Written:
        assert self._graders, "A reward needs graders."
        setup = self._setup
        submitted = attempts.of_rollout(setup.pair.student.chat, examples, rollout, setup.graded)
        grades = shared_grading.by_key(self._graders, submitted, hosts.Channel("rewards"))
        rewards_PG = np.full(rollout.lengths_PG.shape, np.nan)
        for row, grade in grades.items():
            rewards_PG[row] = grade.correct
        rollout = rollout.with_advantages(advantages.of_groups(rewards_PG))
        return Written("student", examples, rollout, counts, (), grades, rewards_PG)

    def _prompts(self, examples: Sequence[Example], writer: str, longest: int = 0) -> PromptPair:
        if writer != "rewrite":
            return self._setup.prompts.batch(examples)
        ours, theirs = [e.student_ids for e in examples], [e.teacher_ids for e in examples]
        longest = max(longest, *map(len, theirs))
        length = turns.prompt_length(longest, max(longest, self._rewriter.cap))
        return PromptPair(pad(ours, self._setup.prompts.longest[0]), pad(theirs, length))

    def _with_prompts(self, inputs: program.StepInputs, prompts: PromptPair) -> program.StepInputs:
        return inputs._replace(prompts=sharding.replicate(prompts, self._setup.mesh))

    def _compile(self, models: Models, inputs: program.StepInputs) -> None:
        """The largest shapes now, so that a lack of memory shows before anything is sampled."""
        settings, example = self._setup.settings, self._setup.prompts.for_step(1)[0]
        if writing.student_samples(settings):
            self._student.prepare(models.state.student, models.tables, inputs)
        for writer in writing.writers(settings):
            rollout = writing.empty_rollout(settings, writer)
            prompts = self._prompts([example] * len(rollout.ids_PGT), writer, self._rewriter.cap)
            self._learner.prepare(*models, self._with_prompts(inputs, prompts), rollout)
            if writer in ("teacher", "rewrite"):
                self._teacher.prepare(*self._wave(models, inputs, prompts.teacher, 0))


def notes(written: Written) -> list[Mapping[str, Any]]:
    """What else is saved with the responses to each prompt."""
    own = {"writer": written.writer}
    return [own | {"draft": draft} for draft in written.drafts] or [own] * len(written.examples)
