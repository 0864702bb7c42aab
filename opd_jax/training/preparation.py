"""A run's inputs, with every check that needs no weights."""

import dataclasses
import datetime
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import hosts, sharding
from opd_jax.config import schema
from opd_jax.errors import UserError, suggestion
from opd_jax.evaluation import attempts, evaluator, heldout
from opd_jax.evaluation import sources as eval_sources
from opd_jax.objectives import fingerprint, recipe
from opd_jax.planning import memory
from opd_jax.step import precision
from opd_jax.tasks import overlap, sources
from opd_jax.tasks.prompt_set import PromptSet
from opd_jax.training.pair import Member, Pair, open_pair
from opd_jax.training.record import RunRecord

_log = logging.getLogger(__name__)

_REFERENCES_SAMPLED = 1000


@dataclasses.dataclass(frozen=True)
class Setup:
    settings: schema.Settings
    mesh: Mesh
    dtype: jnp.dtype
    pair: Pair
    prompts: PromptSet
    # Only for a user's own objective.
    objective: fingerprint.Fingerprint | None = None
    benchmarks: Sequence[eval_sources.Benchmark] = ()
    # Which training problems' rollouts are graded.
    graded: attempts.Coverage = "none"

    def record(self) -> RunRecord:
        student, teacher = self.pair.student, self.pair.teacher
        return RunRecord(
            self.settings,
            model_revisions={m.chat.role: m.source.revision() for m in (student, teacher)},
            prompts_digest=self.prompts.digest(),
            start_date=student.chat.date.isoformat(),
            stop_ids=self.pair.stop_ids,
            student_template=student.chat.tokenizer.chat_template,
            objective_fingerprint=self.objective and self.objective._asdict(),
        )


def set_up(settings: schema.Settings, resumed: RunRecord | None = None) -> Setup:
    objective = recipe.from_settings(settings.objective)
    mesh, devices = make_mesh(settings), jax.devices()
    memory.require_fit(settings, devices)
    settings, benchmarks = _with_benchmarks(settings, resumed)
    _check_best_metric(settings, benchmarks)
    problems = sources.load(settings.data)
    for benchmark in benchmarks:
        overlap.warn(problems, benchmark.problems, benchmark.name)

    revisions: dict[str, str] = {}
    date = datetime.date.fromisoformat(hosts.from_first(datetime.date.today().isoformat))
    if resumed:
        date = datetime.date.fromisoformat(resumed.start_date)
        # A hub model stays at the commit that the run began with.
        revisions = {
            role: revision
            for role, revision in resumed.model_revisions.items()
            if getattr(resumed.settings, role) == getattr(settings, role)
        }
    pair = open_pair(settings, revisions, date)
    traced = fingerprint.take(objective, vocabulary=len(pair.tables.is_token_V))
    for caveat in recipe.caveats(settings):
        _log.warning(caveat)
    prompts = PromptSet(
        problems,
        pair.student.chat,
        pair.teacher.chat,
        settings,
        resumed.prompts_digest if resumed else None,
    )
    memory.require_fit(settings, devices, prompt_tokens=prompts.longest[0])
    for member, longest in zip((pair.student, pair.teacher), prompts.longest, strict=True):
        warn_past_context(member, longest, settings.rollout.max_new_tokens, "rollout")
    chats = pair.student.chat, pair.teacher.chat
    benchmarks = [eval_sources.tokenised(benchmark, *chats) for benchmark in benchmarks]
    dtype = precision.compute_dtype(settings.precision, devices[0])
    is_custom = callable(settings.objective.name)
    sample = problems[:_REFERENCES_SAMPLED]
    graded = attempts.coverage(sample, settings.eval) if settings.log.accuracy else "none"
    identity = traced if is_custom else None
    return Setup(settings, mesh, dtype, pair, prompts, identity, benchmarks, graded)


def make_mesh(settings: schema.Settings) -> Mesh:
    return sharding.make_mesh(settings.mesh, jax.devices())


def warn_past_context(member: Member, longest: int, new_tokens: int, section: str) -> None:
    if longest + new_tokens > member.architecture.context:
        _log.warning(
            "The longest prompt (%d tokens) and %s.max_new_tokens exceed the %s's context "
            "of %d tokens. It is unreliable past that: lower %s.max_new_tokens.",
            *(longest, section, member.chat.role, member.architecture.context, section),
        )


def evaluated_metrics(
    settings: schema.Settings, benchmarks: Sequence[eval_sources.Benchmark]
) -> list[str]:
    return [*(heldout.METRICS if settings.holdout else ()), *evaluator.metric_names(benchmarks)]


def _with_benchmarks(
    settings: schema.Settings, resumed: RunRecord | None
) -> tuple[schema.Settings, list[eval_sources.Benchmark]]:
    try:
        return settings, eval_sources.load(settings) if settings.eval.every else []
    except UserError as error:
        if not resumed or resumed.settings.eval.sources:
            raise UserError(f"{error} To train without it, set eval.sources=''.") from error
        # Its config file may have gained them since.
        _log.warning("The run began without eval.sources, and goes on so: %s", error)
        without = dataclasses.replace(settings.eval, sources="", per_source={})
        return dataclasses.replace(settings, eval=without), []


def _check_best_metric(settings: schema.Settings, benchmarks: list[eval_sources.Benchmark]) -> None:
    names = evaluated_metrics(settings, benchmarks)
    if (metric := settings.checkpoint.best) and metric not in names:
        fix = (
            suggestion(metric, names)
            if names
            else "Set eval.every, and eval.sources or data.holdout."
        )
        raise UserError(f"checkpoint.best is {metric}, which this run does not evaluate. {fix}")
