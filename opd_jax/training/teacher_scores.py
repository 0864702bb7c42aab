"""With `eval.teacher`, the teacher answers a task's benchmarks too."""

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
from opd_jax.evaluation.responses import Responder
from opd_jax.evaluation.suite import Benchmark
from opd_jax.grading import GraderPool
from opd_jax.models.decoder import Decoder
from opd_jax.planning import footprint
from opd_jax.sampling.generator import Generator
from opd_jax.setup import devices
from opd_jax.setup.task import Task, warn_past_context
from opd_jax.sources.base import Learner, Sampler
from opd_jax.tracking import console

_log = logging.getLogger(__name__)

# Of a device's memory. The rest is for what the estimate leaves out.
_USABLE = 0.85


def benchmarks(task: Task) -> list[Benchmark]:
    """Returns those that the teacher answers, as the student is given them."""
    asked = [b for b in task.benchmarks if b.settings.teacher and b.is_graded]
    return asked if task.settings.teacher.model else []


def measure(
    task: Task, workdir: Path, learner: Learner, graders: GraderPool, step: int
) -> dict[str, float]:
    """Returns scores that are named as a student's. Those in the workdir are not sampled again."""
    teacher, own = task.pair.teacher, [_for_teacher(b, task) for b in benchmarks(task)]
    # Outside of eval/, whose folders are the student's, and are forgotten with their steps.
    folder = workdir / "baselines" / "teacher" / task.name
    record = {"digest": evaluator.digest([_identity(task), evaluator.describe(own)])}
    saved = hosts.from_first(folders.read_record, folder)
    wanted = record | {"grading": evaluator.describe_grading(own)}
    if "metrics" in saved and all(saved.get(key) == value for key, value in wanted.items()):
        return saved["metrics"]

    _log.info("The teacher answers the benchmarks, once for the whole run.")
    for benchmark in own:
        longest, cap = _longest_prompt(benchmark), benchmark.sampling.max_new_tokens
        warn_past_context(teacher, longest, cap, "eval")
    run = evaluator.Evaluator(own, teacher.chat, graders, task.name, "The teacher's scores")
    with (
        _as_it_began(task, learner, step) as model,
        contextlib.closing(console.EvalProgress()) as progress,
    ):
        generator = Generator(
            model, learner.teacher_tables, task.backend, task.mesh, (learner.seed, 0)
        )
        return run(Responder(generator), folder, record, progress.show)[0]


def _identity(task: Task) -> list[Any]:
    """Lists what decides the answers besides the prompts, which an episode does not have yet."""
    teacher = task.pair.teacher
    chat = vars(task.settings.teacher) | {"model": teacher.chat.tokenizer.chat_template}
    revision = hosts.from_first(teacher.source.revision)
    precision = str(task.backend.dtype) + " from int8" * task.settings.precision.int8_teacher
    return [revision, chat, task.pair.stop_ids, task.settings.seed, precision]


def _for_teacher(benchmark: Benchmark, task: Task) -> Benchmark:
    """Keeps the very problems that the student answers, even if the teacher's prompt is longer."""
    chat, problems = task.pair.teacher.chat, [example.problem for example in benchmark.examples]
    examples = tokenise(problems, chat, chat, hosts.Channel("benchmarks"))
    own = dataclasses.replace(benchmark, examples=examples)
    for sampling in _layouts(benchmark.sampling, task.settings, task.job):
        if _bytes(sampling, _longest_prompt(own), task) <= _USABLE * task.job.bytes_per_device:
            break
    return dataclasses.replace(own, sampling=sampling)


def _longest_prompt(benchmark: Benchmark) -> int:
    lengths = (len(example.student_ids) for example in benchmark.examples)
    return max(lengths, default=benchmark.settings.max_prompt_tokens or 0)


def _layouts(
    students: schema.Sampling, settings: schema.Settings, job: footprint.Job
) -> Iterator[schema.Sampling]:
    """Yields the student's layout, then ever fewer slots: a teacher's cache is as a rule larger."""
    sizes = job.mesh_sizes(settings)
    shared = math.gcd(sizes["fsdp"] * sizes["tensor"], job.teacher.kv_heads)
    degrees = [n for n in range(1, job.most_tensor + 1) if shared % n == 0]
    degrees.sort(key=lambda degree: abs(degree - students.tensor))
    slots, prompts = students.slots or students.rows, students.prompts
    while slots:
        for degree in degrees:
            yield dataclasses.replace(students, slots=slots, prompts=prompts, tensor=degree)
        slots, prompts = slots // 2, max(prompts // 2, 1)


def _bytes(sampling: schema.Sampling, prompt_tokens: int, task: Task) -> float:
    """Estimates what one device holds while the teacher samples beside training's state."""
    settings, job = task.settings, task.job
    held = sum(footprint.estimate(settings, job).held.values())
    if _follows_student(task) and not settings.lora.rank:  # Its first weights may be loaded.
        held += 2 * footprint.weights_per_device(job.teacher, job.mesh_sizes(settings))
    sampler = Sampler("teacher", sampling, prompt_tokens)
    return held + sum(footprint.sampling(settings, job, sampler).values())


def _follows_student(task: Task) -> bool:
    return task.settings.teacher.weights in ("live", "ema")


def _as_it_began(
    task: Task, learner: Learner, step: int
) -> contextlib.AbstractContextManager[Decoder]:
    if step and _follows_student(task):
        return devices.frozen(task.pair.teacher, task.mesh, task.backend.dtype)
    return contextlib.nullcontext(learner.teacher.model)
