"""The student samples its own responses, and those that take long run on into later steps."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np

from opd_jax import compiling
from opd_jax.compiling import Program
from opd_jax.data.examples import Example, prompt_pair
from opd_jax.ops.backends import Backend
from opd_jax.sampling import carrying
from opd_jax.sampling.books import Request
from opd_jax.sampling.carrying import Carried, CarrySpec
from opd_jax.sources.base import Collected, Learner, Models
from opd_jax.sources.on_policy import OnPolicy
from opd_jax.step import learn
from opd_jax.step.learn import StepOutputs
from opd_jax.step.optimizer import TrainState
from opd_jax.step.spec import Frozen, StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, DecodeCounts, PromptPair, Prompts


class Carrying(OnPolicy):
    """It draws one step ahead, so that a slot always has a row to take."""

    def carried(self, task: str) -> dict[str, Carried]:
        return {_key(task): carrying.at_start(self.sampling)}

    def programs(self, learner: Learner) -> list[Program]:
        zeros_R = np.zeros(2 * self.sampling.rows, np.int32)
        prompts = prompt_pair([], self.widths, self._prompts)
        program = self._program(learner, prompts, zeros_R, zeros_R)
        if self._is_fused:
            return [program]
        # A hook gives each row a prompt of its own.
        guided, rows = self.empty_batch(*self.largest_shape())
        batch = Batch(guided if self.responses.hook else prompts, rows.with_extras(age=rows.ids_RT))
        return [program, learner.program(learn.learn, self.spec, batch)]

    def step(
        self, learner: Learner, models: Models, draw: Callable[[int], Sequence[Example]]
    ) -> tuple[TrainState, Collected, StepOutputs]:
        examples, prompt_R, number_R = self._rows(learner, draw)
        results = self._program(
            learner, prompt_pair(examples, self.widths), prompt_R, number_R
        ).start()
        if self._is_fused:
            state, (outputs, decoded) = results[0], compiling.to_host(results[1])
            return state, self.collected(examples, outputs.rows, decoded), outputs
        collected = self.reviewed(models, examples, compiling.to_host(results[1]))
        state, outputs = learner.program(learn.learn, self.spec, collected.batch).start()
        return _with_carried(state, learner.task, results[0]), collected, compiling.to_host(outputs)

    @property
    def _is_fused(self) -> bool:
        return not (self.aligner or self.needs_grades)

    @property
    def _prompts(self) -> int:
        """Beside the last two steps' prompts, each carried row may have one of its own."""
        return 2 * self.sampling.prompts + self.sampling.rows

    @functools.cached_property
    def _drawn(self) -> dict[int, Sequence[Example]]:
        """This keeps the steps' examples for as long as a row needs them."""
        return {}

    def _rows(
        self, learner: Learner, draw: Callable[[int], Sequence[Example]]
    ) -> tuple[list[Example], np.ndarray, np.ndarray]:
        """Returns the examples, and the example and number of each carried row and each new one."""
        size, count, step = self.sampling.prompts, self.sampling.rows, learner.task_step
        carried_R = compiling.to_host(learner.state.carried[_key(learner.task)].number_R)
        number_R = np.append(carried_R, step * count + np.arange(count, dtype=np.int32))
        of_rows = (number_R // self.sampling.group_size).tolist()
        prompts = [*dict.fromkeys([*range((step - 1) * size, (step + 1) * size), *of_rows])]
        steps = {prompt // size + 1 for prompt in prompts}
        for done in self._drawn.keys() - steps:
            del self._drawn[done]
        self._drawn.update({new: draw(new) for new in sorted(steps - self._drawn.keys())})
        examples = [self._drawn[prompt // size + 1][prompt % size] for prompt in prompts]
        prompt_R = np.array([*map(prompts.index, of_rows)], np.int32)
        return examples + examples[:1] * (self._prompts - len(examples)), prompt_R, number_R

    def _program(
        self, learner: Learner, prompts: PromptPair, prompt_R: np.ndarray, number_R: np.ndarray
    ) -> Program:
        sampling = self.sampling
        # A row has the randomness that it would have had in its own step. Tasks count steps alike.
        seed = learner.seed ^ zlib.crc32(learner.task.encode()) >> 1
        student = dataclasses.replace(learner.student, stream=(seed,))
        step_R, row_R = np.divmod(number_R, sampling.rows)
        stream_RJ = np.column_stack([step_R + 1, *np.divmod(row_R, sampling.group_size)])
        request = student.asking(prompts.student, prompt_R, stream_RJ, sampling)
        together = sampling.group_size if self.needs_grades else 1
        spec = CarrySpec(student.spec(sampling), self.spec.packing, together, self.spec.updates)
        if self._is_fused:
            fused = _FusedSpec(spec, self.spec, learner.task)
            return learner.program(carry_and_learn, fused, request, number_R, prompts.teacher)
        carried = learner.state.carried[_key(learner.task)]
        arguments = student.model, student.tables.for_sampling, request, number_R, carried
        return Program(carrying.sample, spec, learner.mesh, arguments)


def _key(task: str) -> str:
    """A checkpoint names its arrays by their keys, which cannot be empty."""
    return task or "run"


def _with_carried(state: TrainState, task: str, carried: Carried) -> TrainState:
    return state._replace(carried=state.carried | {_key(task): carried})


@dataclasses.dataclass(frozen=True)
class _FusedSpec:
    carry: CarrySpec
    step: StepSpec
    task: str

    @property
    def backend(self) -> Backend:
        return self.step.backend


def carry_and_learn(
    spec: _FusedSpec,
    state: TrainState,
    frozen: Frozen,
    tables: TokenTables,
    request: Request,
    number_R: jax.Array,
    for_teacher: Prompts,
    rate: jax.Array,
) -> tuple[TrainState, tuple[StepOutputs, DecodeCounts]]:
    carried, (rows, decoded) = carrying.sample(
        spec.carry, state.student, tables, request, number_R, state.carried[_key(spec.task)]
    )
    # The barrier keeps learning from starting early, so that the two share their memory.
    carried, batch = jax.lax.optimization_barrier(
        (carried, Batch(PromptPair(request.prompts, for_teacher), rows))
    )
    state, outputs = learn.learn(spec.step, state, frozen, tables, batch, rate)
    return _with_carried(state, spec.task, carried), (outputs, decoded)
