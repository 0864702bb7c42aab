"""A source decides who writes a step's tokens. The rest of a step is the same for all."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from opd_jax import compiling
from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.data.attempts import Grades
from opd_jax.data.examples import Example, prompt_pair
from opd_jax.models.pair import Pair
from opd_jax.sampling.generator import TRAINING_TEACHER_STREAM, Generator
from opd_jax.step import learn
from opd_jax.step.learn import StepOutputs
from opd_jax.step.optimizer import TrainState
from opd_jax.step.spec import Frozen, StepSpec, find
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, DecodeCounts, Rows


class Models(NamedTuple):
    """A source makes its batch with these. The generators have the step's own randomness."""

    student: Generator
    teacher: Generator
    # The two models' tokenizers, templates and stop tokens.
    pair: Pair
    # Takes rows with the example of each, and grades those that can be graded.
    grade: Callable[[Sequence[Example], Rows], Grades]


class Sampler(NamedTuple):
    """This is the largest call that a source makes to one of its generators."""

    model: Literal["student", "teacher"]
    sampling: schema.Sampling
    width: int

    def program(self, learner: "Learner") -> Program:
        generator: Generator = getattr(learner, self.model)
        request = generator.request([], self.sampling, self.width, [])
        return generator.program(self.sampling, request)


@dataclasses.dataclass(frozen=True)
class Collected:
    """This is a step's batch, on the host, and what the logs are to say of it."""

    batch: Batch
    # Where the rows that are not padding are, in the order of `examples` and `notes`.
    places_R: np.ndarray
    examples: Sequence[Example]
    decoded: DecodeCounts
    # More fields for each row in the saved rollouts.
    notes: Sequence[Mapping[str, Any]] = ()
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Seconds of the step, which the logs give as shares of it.
    times: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # If the source has graded the rows, the logs do not grade them again.
    grades: Grades = dataclasses.field(default_factory=dict)

    def real(self, tree_R: Any) -> Any:
        """Takes the rows that are not padding from arrays that have one for each of the batch's."""
        return jax.tree.map(lambda x_R: x_R[self.places_R], tree_R)


@dataclasses.dataclass(frozen=True)
class Learner:
    """A task has this on the devices at one step. For `plan`, shapes stand for the arrays."""

    spec: StepSpec
    mesh: Mesh
    state: TrainState
    frozen: Frozen
    tables: TokenTables
    # In the teacher's own ids.
    teacher_tables: TokenTables
    seed: int = 0
    step: int = 0
    rate: float = 0.0
    # As in `Program`.
    check: Callable[[jax.stages.Compiled], None] | None = None
    # The task's name, and how many steps it has had with this one.
    task: str = ""
    task_step: int = 0

    @property
    def student(self) -> Generator:
        return Generator(
            self.state.student,
            self.tables,
            self.spec.backend,
            self.mesh,
            (self.seed, self.step),
            "student",
            admits_broken=True,  # The checks after the step say more.
            logprob_temperature=self.spec.student_temperature,
            int8_cache=self.spec.int8_cache,
            step=self.step,
        )

    @property
    def teacher(self) -> Generator:
        model = find(self.spec.teacher, self.state, self.frozen)
        stream = self.seed, self.step, TRAINING_TEACHER_STREAM
        return Generator(
            model,
            self.teacher_tables,
            self.spec.backend,
            self.mesh,
            stream,
            "teacher",
            step=self.step,
        )

    def program(self, function: Callable[..., Any], spec: compiling.Spec, *inputs: Any) -> Program:
        """Returns a program that is called as `learn` is, with `inputs` in the batch's place."""
        arguments = self.state, self.frozen, self.tables, *inputs, np.float32(self.rate)
        return Program(function, spec, self.mesh, arguments, updates_state=True, check=self.check)


@dataclasses.dataclass(frozen=True)
class Source(abc.ABC):
    """A source defines `collect` and `samplers`. All that lasts between steps is in `carried`."""

    # As in `responses.writer`, and what messages call its responses.
    writer: ClassVar[str]
    description: ClassVar[str]
    # How many whole responses it adds to the teacher's prompt.
    responses_in_teacher_prompt: ClassVar[int] = 0

    spec: StepSpec
    sampling: schema.Sampling
    responses: schema.Responses
    environment: schema.Environment
    # The longest prompt of the task, for the student and for the teacher.
    widths: tuple[int, int]
    # If the teacher scores, and reads other tokens than the student writes.
    aligner: ByteAligner | None
    # Gives at least the number of the teacher's tokens in a text.
    count_tokens: Callable[[str], int]

    @property
    def is_on_policy(self) -> bool:
        return schema.WRITERS[self.writer].on_policy

    @abc.abstractmethod
    def collect(self, models: Models, drawn: Sequence[Any]) -> Collected:
        """Makes the batch for what the step has drawn: examples, or in an environment seeds."""

    @abc.abstractmethod
    def samplers(self) -> list[Sampler]:
        """Says what `collect` samples, so that a run can lay it out and compile it beforehand."""

    def largest_shape(self) -> tuple[int, int, tuple[int, int]]:
        """Returns the prompts of the largest batch, the rows for each, and the prompts' widths."""
        return self.sampling.prompts, self.sampling.group_size, self.widths

    def programs(self, learner: Learner) -> list[Program]:
        """Lists the programs of a step, at their largest."""
        return [
            *(sampler.program(learner) for sampler in self.samplers()),
            learner.program(learn.learn, self.spec, self.empty_batch(*self.largest_shape())),
        ]

    def step(
        self, learner: Learner, models: Models, draw: Callable[[int], Sequence[Any]]
    ) -> tuple[TrainState, Collected, StepOutputs]:
        """Collects a batch and learns from it. The outputs are on the host.

        `draw` gives what any of the task's steps draws.
        """
        collected = self.collect(models, draw(learner.task_step))
        state, outputs = learner.program(learn.learn, self.spec, collected.batch).start()
        return state, collected, compiling.to_host(outputs)

    def carried(self, task: str) -> dict[str, Any]:
        """Returns its part of `TrainState.carried` at the start of a run, on the host."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Ends any processes that `collect` has started."""

    def collected(
        self,
        examples: Sequence[Example],
        rows: Rows,
        decoded: DecodeCounts,
        widths: tuple[int, int] | None = None,
    ) -> Collected:
        """Makes a batch of these rows, whose `prompt_R` counts the examples."""
        batch = Batch(prompt_pair(examples, widths or self.widths), self.aligned(rows))
        return Collected(
            batch, np.arange(len(rows.prompt_R)), [examples[p] for p in rows.prompt_R], decoded
        )

    def empty_batch(self, prompts: int, group_size: int, widths: tuple[int, int]) -> Batch:
        rows = Rows.of([()] * prompts * group_size, group_size, self.sampling.max_new_tokens, ())
        if self.is_on_policy:
            logprobs_RT, entropy_RT = np.zeros((2, *rows.ids_RT.shape), np.float32)
            rows = rows._replace(logprobs_RT=logprobs_RT, entropy_RT=entropy_RT)
        if self.spec.objective.needs_rewards:
            advantages_R, rewards_R = np.zeros((2, len(rows.ids_RT)), np.float32)
            rows = rows.with_extras(advantage=advantages_R, reward=rewards_R)
        if self.responses.hook:
            rows = rows.with_extras(weight=np.ones(len(rows.ids_RT), np.float32))
        # Empty responses have the shortest alignment, which is the one that most steps use.
        return Batch(prompt_pair([], widths, prompts), self.aligned(rows))

    def aligned(self, rows: Rows) -> Rows:
        return self.aligner(rows) if self.aligner else rows
