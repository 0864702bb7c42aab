"""A step's three phases are compiled apart to be timed, since one program has one clock."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.sampling.sampler import Request
from opd_jax.sources.base import Learner
from opd_jax.step import learn, score
from opd_jax.step.learn import StepOutputs
from opd_jax.step.optimizer import TrainState
from opd_jax.step.spec import Frozen, StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, PromptPair, Rows


def scoring(learner: Learner, prompts: PromptPair, rows: Rows) -> Program:
    arguments = learner.frozen["teacher"], learner.tables, Batch(prompts, rows)
    return Program(score.score, learner.spec, learner.mesh, arguments)


def updating(learner: Learner, prompts: PromptPair, scored: Rows) -> Program:
    return learner.program(_updates, learner.spec, Batch(prompts, scored))


def _updates(
    spec: StepSpec,
    state: TrainState,
    frozen: Frozen,
    tables: TokenTables,
    batch: Batch,
    rate: jax.Array,
) -> tuple[TrainState, StepOutputs]:
    """This is `learn` on rows that have their targets, which it need not return."""
    state, outputs = learn.learn(spec, state, frozen, tables, batch, rate)
    return state, outputs._replace(rows=outputs.rows._replace(extras={}))


def compiled(
    learner: Learner, sampling: schema.Sampling, request: Request
) -> list[jax.stages.Compiled]:
    """Compiles the rollout, the scoring and the updates at once, each in a thread."""
    prompts = PromptPair(request.prompts, request.prompts)
    with ThreadPoolExecutor(3) as threads:
        lowered: Any = learner.student.program(sampling, request).lower()
        jobs = [threads.submit(lowered.compile)]
        lowered = scoring(learner, prompts, lowered.out_info.rows).lower()
        jobs.append(threads.submit(lowered.compile))
        jobs.append(threads.submit(updating(learner, prompts, lowered.out_info).lower().compile))
    return [job.result() for job in jobs]
