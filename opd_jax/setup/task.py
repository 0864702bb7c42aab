"""A run's inputs, with every check that needs no weights."""

import contextlib
import dataclasses
import datetime
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import hosts, sharding
from opd_jax.config import schema, templates
from opd_jax.data import loading, overlap
from opd_jax.data.problem import Problem
from opd_jax.data.prompt_set import PromptSet
from opd_jax.environments import Description
from opd_jax.errors import UnusableTemplate, UserError
from opd_jax.evaluation import attempts, evaluator, games, heldout, scores, suite
from opd_jax.models.pair import Member, Pair, open_pair
from opd_jax.objectives import fingerprint, recipe
from opd_jax.planning import layout, memory
from opd_jax.planning.footprint import Job
from opd_jax.sampling import episodes
from opd_jax.step import precision, writing
from opd_jax.text.chat import ChatFormat
from opd_jax.tracking import metrics
from opd_jax.workdir.record import TRAIN_ON, RunRecord

_log = logging.getLogger(__name__)

_REFERENCES_SAMPLED = 1000
_STARTS_TRIED = 16


@dataclasses.dataclass(frozen=True)
class Setup:
    """Of one task. Its settings have the layout that was chosen."""

    settings: schema.Settings
    mesh: Mesh
    dtype: jnp.dtype
    pair: Pair
    # None in an environment.
    prompts: PromptSet
    # Only for a user's own objective.
    objective: fingerprint.Fingerprint | None = None
    benchmarks: Sequence[suite.Benchmark] = ()
    # Which training problems' rollouts are graded.
    graded: attempts.Coverage = "none"
    # Empty if the config has no `tasks`.
    name: str = ""
    environment: Description | None = None
    job: Job = None  # type: ignore[assignment]
    # As in `RunRecord`.
    rewards: Mapping[str, str] = dataclasses.field(default_factory=dict)
    heldout_games: int = 0
    # Empty unless the environment has a finite set of games.
    games_key: str = ""

    def record(self) -> RunRecord:
        student, teacher = self.pair.student, self.pair.teacher
        return RunRecord(
            self.settings,
            model_revisions={m.chat.role: m.source.revision() for m in (student, teacher)},
            prompts_digest=self.environment.digest if self.environment else self.prompts.digest(),
            start_date=student.chat.date.isoformat(),
            stop_ids=self.pair.stop_ids,
            student_template=student.chat.tokenizer.chat_template,
            objective_fingerprint=self.objective and self.objective._asdict(),
            rewards=self.rewards,
            left_out=overlap.as_text(self.prompts.left_out_keys) if self.prompts else "",
            heldout_among=overlap.as_text(self.prompts.among) if self.prompts else "",
            heldout_games=self.heldout_games,
        )

    def data_metrics(self, task_step: int) -> dict[str, int]:
        """Counts what never trains, at a task's first step or for as long as a count can grow."""
        if self.environment:
            return {"data/left_out_games": self.heldout_games} if task_step == 1 else {}
        if task_step > 1 and not self.prompts.is_lazy:
            return {}
        skipped, left_out = self.prompts.skipped, self.prompts.left_out
        return {"data/skipped_prompts": skipped, "data/left_out_prompts": left_out}

    def training_seeds(self, task_step: int, games: int, group_size: int) -> list[int]:
        assert self.environment
        return episodes.training_seeds(
            self.settings.seed,
            task_step,
            games,
            group_size,
            self.heldout_games,
            self.environment.games or 1,
        )

    @property
    def teacher_place(self) -> str:
        """The same for tasks that share a teacher, however they spell its name."""
        source = self.pair.teacher.source
        return source.place

    def logged_metrics(self) -> list[str]:
        """Lists the metrics that every evaluation gives."""
        names = [*heldout.metric_names(self.settings), *evaluator.metric_names(self.benchmarks)]
        held = self.prompts.heldout if self.prompts else ()
        if any(attempts.is_covered(example.problem, self.graded) for example in held):
            names.append(heldout.ACCURACY)
        return [metrics.in_task(self.name, name) for name in names]

    def evaluated_metrics(self) -> list[str]:
        """Adds the success at each kind of game, which is logged only if that kind is played."""
        return self.logged_metrics() + [
            metrics.in_task(self.name, f"eval/{benchmark.name}/{scores.success_of(kind)}")
            for benchmark in self.benchmarks
            for kind in (benchmark.games.description.kinds if benchmark.games else ())
        ]

    def laid_out(self, chosen: schema.Settings) -> "Setup":
        """With the layout of `chosen`."""
        settings = layout.of(chosen).applied(self.settings)
        benchmarks = [suite.laid_out(b, settings.rollout) for b in self.benchmarks]
        return dataclasses.replace(
            self, settings=settings, mesh=make_mesh(settings), benchmarks=benchmarks
        )


def set_up(
    settings: schema.Settings,
    resumed: RunRecord | None = None,
    name: str = "",
    student: Member | None = None,
    among: overlap.Keys = frozenset(),
) -> Setup:
    """Sets up one task, from which `TaskSet` then takes what evaluations need.

    `student` is that of the run's first task, if this is a later one. `among` is as in `PromptSet`.
    """
    objective = recipe.from_settings(settings.objective)
    with _with_a_way_on(resumed):
        templates.check_placeholders(settings)
    mesh, devices = make_mesh(settings), jax.devices()
    job = layout.job_on(devices, settings)
    memory.require_fit(layout.choose(settings, job), devices)
    benchmarks = load_benchmarks(settings)
    problems: Sequence[Problem] = ()
    if not settings.environment.name:
        problems = loading.load(settings.data, responses=settings.responses.writer == "data")
    graded = _graded(settings, problems[:_REFERENCES_SAMPLED])

    with _with_a_way_on(resumed):
        pair = _open_as_before(settings, resumed, student)
    chats = pair.student.chat, pair.teacher.chat
    traced = fingerprint.take(objective, vocabulary=len(pair.tables.is_token_V))
    for caveat in recipe.caveats(settings):
        _log.warning(caveat)
    environment, games_key = _environment(settings, pair)
    prompts: Any = None
    if not environment:
        prompts = prompt_set(problems, chats, settings, resumed, among)
    longest = prompts.longest if prompts else (settings.data.max_prompt_tokens,) * 2
    job = dataclasses.replace(job, prompt_tokens=longest[0], teacher_prompt_tokens=longest[1])
    chosen = layout.choose(settings, job)
    memory.require_fit(chosen, devices, job.prompt_tokens)
    if settings.responses.writer == "rewrite":
        longest = longest[0], longest[1] + settings.rollout.max_new_tokens
    for member, length in zip((pair.student, pair.teacher), longest, strict=True):
        warn_past_context(member, length, settings.rollout.max_new_tokens, "rollout")

    if settings.objective.anchor_share and pair.tables.translation:
        raise UserError(
            "objective.anchor_share mixes the teacher with the student as it began, so the two "
            "need one vocabulary. Choose a teacher with the student's tokenizer, or set it to 0."
        )
    return Setup(
        settings,
        mesh,
        precision.compute_dtype(settings.precision, devices[0]),
        pair,
        prompts,
        traced if callable(settings.objective.name) else None,
        [suite.tokenised(benchmark, *chats) for benchmark in benchmarks],
        graded,
        name,
        environment,
        job,
        _rewards(settings, problems),
        games_key=games_key,
    ).laid_out(chosen)


def prompt_set(
    problems: Sequence[Problem],
    chats: tuple[ChatFormat, ChatFormat],
    settings: schema.Settings,
    resumed: RunRecord | None,
    among: overlap.Keys,
) -> PromptSet:
    """A resumed run holds out the prompts that it began with, whatever `among` is now."""
    if resumed:
        among = overlap.from_text(resumed.heldout_among)
    return PromptSet(problems, *chats, settings, resumed.prompts_digest if resumed else None, among)


@contextlib.contextmanager
def _with_a_way_on(resumed: RunRecord | None) -> Iterator[None]:
    """A template that is mended gives other prompts, so the run cannot be resumed with it."""
    try:
        yield
    except UnusableTemplate as error:
        if not resumed:
            raise
        raise UserError(
            f"{error} If the run began with that template, it cannot go on. {TRAIN_ON}"
        ) from error


def _graded(settings: schema.Settings, problems: Sequence[Problem]) -> attempts.Coverage:
    if settings.environment.name:
        return "none"
    covered = attempts.coverage(problems, settings.eval)
    if not writing.has_rewards(settings):
        return covered if settings.log.accuracy else "none"
    if not any(attempts.is_covered(problem, covered) for problem in problems):
        raise UserError(
            f"A reward needs graded responses, and nothing in {settings.data.source} is graded. "
            "Give it a column of answers (data.answer_key), or set eval.grader to a function of "
            "your own. Answers in prose also need eval.grade=True."
        )
    return covered


def _rewards(settings: schema.Settings, problems: Sequence[Problem]) -> dict[str, str]:
    """Without a reward these only measure, and a resumed run may change them."""
    if settings.environment.name or not writing.has_rewards(settings):
        return {}
    return {
        "the edit to eval.grader": attempts.grader_label(settings.eval.grader),
        "the edit to the answers of data.source": attempts.references_digest(
            problems, settings.eval.grader
        ),
    }


def _environment(settings: schema.Settings, pair: Pair) -> tuple[Description | None, str]:
    if not settings.environment.name:
        return None, ""
    with games.open_pool(settings.environment) as pool:
        limits = settings.environment.max_turns, settings.data.max_prompt_tokens
        player = episodes.Player(pool, pair.student.chat, pair.teacher.chat, *limits)
        player.require_a_start(episodes.training_seeds(settings.seed, 1, _STARTS_TRIED, 1))
        return pool.describe(), games.key(pool, settings.environment.options)


def _open_as_before(
    settings: schema.Settings, resumed: RunRecord | None, student: Member | None
) -> Pair:
    if not resumed:
        today = hosts.from_first(datetime.date.today().isoformat)
        date = student.chat.date if student else datetime.date.fromisoformat(today)
        return open_pair(settings, {}, date, student)
    # A hub model stays at the commit that the run began with.
    revisions = {
        role: revision
        for role, revision in resumed.model_revisions.items()
        if getattr(resumed.settings, role) == getattr(settings, role)
    }
    return open_pair(settings, revisions, datetime.date.fromisoformat(resumed.start_date), student)


def make_mesh(settings: schema.Settings) -> Mesh:
    return sharding.make_mesh(settings.mesh, jax.devices())


def warn_past_context(member: Member, longest: int, new_tokens: int, section: str) -> None:
    if longest + new_tokens > member.architecture.context:
        _log.warning(
            "The longest prompt (%d tokens) and %s.max_new_tokens exceed the %s's context "
            "of %d tokens. It is unreliable past that: lower %s.max_new_tokens, or skip long "
            "prompts with a lower %s.max_prompt_tokens.",
            *(longest, section, member.chat.role, member.architecture.context, section),
            "eval" if section == "eval" else "data",
        )


def load_benchmarks(settings: schema.Settings) -> list[suite.Benchmark]:
    try:
        benchmarks = suite.load(settings)
    except UserError as error:
        raise UserError(f"{error} To train without it, set eval.sources=''.") from error
    return benchmarks + (suite.of_environment(settings) if settings.eval.every else [])
