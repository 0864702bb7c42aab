"""The teacher's own scores on a task's benchmarks, for `eval.teacher`."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data.examples import tokenise
from opd_jax.evaluation import evaluator
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Models, Responder
from opd_jax.evaluation.suite import Benchmark
from opd_jax.grading import GraderPool
from opd_jax.planning import footprint
from opd_jax.setup import devices, task
from opd_jax.setup.task import Setup
from opd_jax.text import masks
from opd_jax.tracking import console
from opd_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)

# Of a device's memory. The rest is for what the estimate leaves out.
_USABLE = 0.85


def benchmarks(setup: Setup) -> list[Benchmark]:
    """Those that the teacher answers, as the student is given them."""
    asked = [b for b in setup.benchmarks if b.settings.teacher and b.is_graded]
    return asked if setup.settings.teacher.model else []


def measure(
    setup: Setup, workdir: Path, trainer: Trainer, graders: GraderPool, step: int
) -> dict[str, float]:
    """Named as a student's scores are. What the workdir has of them is not sampled again."""
    teacher, own = setup.pair.teacher, [_for_teacher(b, setup) for b in benchmarks(setup)]
    # Outside of eval/, whose folders are the student's, and are forgotten with their steps.
    folder = workdir / "baselines" / "teacher" / setup.name
    record = {"digest": evaluator.digest([_identity(setup), evaluator.describe(own)])}
    saved = hosts.from_first(folders.read_record, folder)
    wanted = record | {"grading": evaluator.describe_grading(own)}
    if "metrics" in saved and all(saved.get(key) == value for key, value in wanted.items()):
        return saved["metrics"]

    _log.info("The teacher answers the benchmarks, once for the whole run.")
    for benchmark in own:
        longest, cap = _longest_prompt(benchmark), benchmark.sampling.max_new_tokens
        task.warn_past_context(teacher, longest, cap, "eval")
    responder = Responder(setup.settings, setup.mesh, setup.dtype, None)
    run = evaluator.Evaluator(
        own, teacher.chat, responder, graders, setup.name, "The teacher's scores"
    )
    with (
        _as_it_began(setup, trainer, step) as model,
        contextlib.closing(console.EvalProgress()) as progress,
    ):
        return run(Models(model, None, _tables(setup, trainer)), folder, record, progress.show)


def _identity(setup: Setup) -> list[Any]:
    """What decides the answers besides the prompts, which an episode does not have yet."""
    teacher = setup.pair.teacher
    chat = vars(setup.settings.teacher) | {"model": teacher.chat.tokenizer.chat_template}
    revision = hosts.from_first(teacher.source.revision)
    precision = str(setup.dtype) + " from int8" * setup.settings.precision.int8_teacher
    return [revision, chat, setup.pair.stop_ids, setup.settings.seed, precision]


def _for_teacher(benchmark: Benchmark, setup: Setup) -> Benchmark:
    """The very problems that the student answers, even if the teacher's prompt is longer."""
    chat, problems = setup.pair.teacher.chat, [example.problem for example in benchmark.examples]
    examples = tokenise(problems, chat, chat, hosts.Channel("benchmarks"))
    own = dataclasses.replace(benchmark, examples=examples)
    for sampling in _layouts(benchmark.sampling, setup.settings, setup.job):
        if _bytes(sampling, _longest_prompt(own), setup) <= _USABLE * setup.job.bytes_per_device:
            break
    return dataclasses.replace(own, sampling=sampling)


def _longest_prompt(benchmark: Benchmark) -> int:
    lengths = (len(example.student_ids) for example in benchmark.examples)
    return max(lengths, default=benchmark.settings.max_prompt_tokens or 0)


def _layouts(
    students: schema.Sampling, settings: schema.Settings, job: footprint.Job
) -> Iterator[schema.Sampling]:
    """The student's layout first, then ever fewer slots: a teacher's cache is as a rule larger."""
    sizes = job.mesh_sizes(settings)
    shared = math.gcd(sizes["fsdp"] * sizes["tensor"], job.teacher.kv_heads)
    degrees = [n for n in range(1, job.most_tensor + 1) if shared % n == 0]
    degrees.sort(key=lambda degree: abs(degree - students.tensor))
    slots, prompts = students.slots or students.rows, students.prompts
    while slots:
        for degree in degrees:
            yield dataclasses.replace(students, slots=slots, prompts=prompts, tensor=degree)
        slots, prompts = slots // 2, max(prompts // 2, 1)


def _bytes(sampling: schema.Sampling, prompt_tokens: int, setup: Setup) -> float:
    """On one device, beside what training holds."""
    writing = dataclasses.replace(
        setup.settings,
        rollout=sampling,
        responses=schema.Responses("teacher"),
        train=dataclasses.replace(setup.settings.train, updates_per_rollout=1),
    )
    if _follows_student(setup):  # Its first weights may have to be loaded.
        frozen = dataclasses.replace(writing.teacher, weights="initial")
        writing = dataclasses.replace(writing, teacher=frozen)
    job = dataclasses.replace(setup.job, teacher_prompt_tokens=prompt_tokens)
    held = footprint.estimate(setup.settings, setup.job).held
    estimate = footprint.estimate(writing, job)
    return sum((held | estimate.held).values()) + sum(estimate.phases["teacher writes"].values())


def _follows_student(setup: Setup) -> bool:
    return setup.settings.teacher.weights in ("live", "ema")


def _as_it_began(
    setup: Setup, trainer: Trainer, step: int
) -> contextlib.AbstractContextManager[Any]:
    if step and _follows_student(setup):
        return devices.frozen(setup.pair.teacher, setup.mesh, setup.dtype)
    return contextlib.nullcontext(trainer.teaching)


def _tables(setup: Setup, trainer: Trainer) -> masks.TokenTables:
    if not setup.pair.tables.translation:
        return trainer.tables
    return devices.own_tables(setup.pair.teacher, setup.mesh)
