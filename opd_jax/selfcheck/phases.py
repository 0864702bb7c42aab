"""A step's phases are compiled apart to be timed, since one program has one clock."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.models.decoder import Decoder
from opd_jax.packing import Packs, packed
from opd_jax.sampling.books import Request
from opd_jax.sources.base import Learner
from opd_jax.step import learn, score
from opd_jax.step.spec import StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, PromptPair


def scoring(learner: Learner, batch: Batch) -> Program:
    """Returns the teacher's part of `learning`, alone."""
    arguments = learner.frozen["teacher"], learner.tables, batch
    return Program(_score, learner.spec, learner.mesh, arguments)


def learning(learner: Learner, batch: Batch) -> Program:
    return learner.program(learn.learn, learner.spec, batch)


def _score(spec: StepSpec, teacher: Decoder, tables: TokenTables, batch: Batch) -> Any:
    scorer = score.Scorer(spec, tables, teacher)

    def of_packs(packs: Packs) -> Any:
        targets = scorer.reduced(spec.objective, batch.rows, packs, scorer.read(batch.rows, packs))
        return jax.tree.map(lambda x: x.sum(), targets)

    return packed(of_packs, batch, spec.packing)


def compiled(
    learner: Learner, sampling: schema.Sampling, request: Request
) -> list[jax.stages.Compiled]:
    """Compiles the rollout and the learning at once, each in a thread."""
    with ThreadPoolExecutor(2) as threads:
        lowered: Any = learner.student.program(sampling, request).lower()
        jobs = [threads.submit(lowered.compile)]
        batch = Batch(PromptPair(request.prompts, request.prompts), lowered.out_info.rows)
        jobs.append(threads.submit(learning(learner, batch).lower().compile))
    return [job.result() for job in jobs]
