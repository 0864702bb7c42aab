"""Settings become a task here, with every check that needs no weights."""

import contextlib
import dataclasses
import datetime
import functools
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from opd_jax import hosts, sharding
from opd_jax.config import schema, templates
from opd_jax.data import attempts, grader_identity, loading, overlap
from opd_jax.data.game_set import GameSet, training_seeds
from opd_jax.data.problem import Problem
from opd_jax.data.prompt_set import PromptSet
from opd_jax.errors import UnusableTemplate, UserError
from opd_jax.evaluation import evaluator, games, heldout, scores, suite
from opd_jax.models.pair import Member, Pair, open_pair
from opd_jax.objectives import fingerprint, recipe
from opd_jax.ops.backends import Backend
from opd_jax.planning import layout, memory
from opd_jax.planning.footprint import Job
from opd_jax.sampling import playing
from opd_jax.sources import guidance
from opd_jax.sources import method as methods
from opd_jax.sources.method import Method
from opd_jax.step import own_optimizer
from opd_jax.text.chat import ChatFormat
from opd_jax.tracking import metrics
from opd_jax.workdir.record import TRAIN_ON, RunRecord

_log = logging.getLogger(__name__)

_REFERENCES_SAMPLED = 1000
_STARTS_TRIED = 16


class FrozenModel(NamedTuple):
    member: Member
    int8: bool

    @property
    def place(self) -> Hashable:
        """It is equal for those that can share their weights."""
        return self.member.source.place, self.int8


@dataclasses.dataclass(frozen=True)
class Task:
    """A task is ready to train but for its weights. Its settings have the chosen layout."""

    # Empty if the config has no `tasks`.
    name: str
    settings: schema.Settings
    pair: Pair
    data: PromptSet | GameSet
    job: Job
    benchmarks: Sequence[suite.Benchmark]
    # Which training problems' rollouts are graded.
    graded: attempts.Coverage
    # As in `RunRecord`.
    objective_fingerprint: dict[str, str] | None
    optimizer_fingerprint: dict[str, str] | None
    rewards: Mapping[str, str]

    @functools.cached_property
    def mesh(self) -> Mesh:
        return sharding.make_mesh(self.settings.mesh, jax.devices())

    @functools.cached_property
    def backend(self) -> Backend:
        return Backend.of(self.mesh, self.settings.precision, self.settings.mesh.attention)

    @functools.cached_property
    def method(self) -> Method:
        return methods.of(self.settings, self.backend, self.data.longest, self.pair)

    @property
    def longest_prompts(self) -> tuple[int, int]:
        """These are the student's and the teacher's, with what a source adds."""
        widths = [source.largest_shape()[2] for source in self.method.sources]
        return self.data.longest[0], max(teachers for _, teachers in widths)

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        """These are the "teacher" and the "reference", where they need weights of their own."""
        spec, int8 = self.method.spec, self.settings.precision.int8_teacher
        models = {
            "teacher": FrozenModel(self.pair.teacher, int8),
            "reference": FrozenModel(self.pair.reference, int8=False),
        }
        return {name: own for name, own in models.items() if name in (spec.teacher, spec.reference)}

    def caveats(self) -> list[str]:
        return recipe.caveats(self.settings, self.method.informs_teacher)

    def record(self) -> RunRecord:
        student = self.pair.student
        return RunRecord(
            self.settings,
            model_revisions={m.chat.role: m.source.revision() for m in self.pair.members},
            prompts_digest=self.data.digest(),
            start_date=student.chat.date.isoformat(),
            stop_ids=self.pair.stop_ids,
            student_template=student.chat.tokenizer.chat_template,
            objective_fingerprint=self.objective_fingerprint,
            rewards=self.rewards,
            left_out=overlap.as_text(self.data.left_out_keys),
            heldout_among=overlap.as_text(self.data.among),
            heldout_games=self.data.heldout_games if isinstance(self.data, GameSet) else 0,
            heldout=overlap.as_text(self.data.heldout_keys),
            holdout_seed=self.data.holdout_seed,
            optimizer_fingerprint=self.optimizer_fingerprint,
            data_offset=self.data.offset,
        )

    def logged_metrics(self) -> list[str]:
        """Lists the metrics that every evaluation gives."""
        names = [*heldout.metric_names(self.settings), *evaluator.metric_names(self.benchmarks)]
        if any(attempts.is_covered(example.problem, self.graded) for example in self.data.heldout):
            names.append(heldout.ACCURACY)
        return [metrics.in_task(self.name, name) for name in names]

    def evaluated_metrics(self) -> list[str]:
        """Adds a grader's rewards, and the success at each kind of game, if that is played."""
        logged, names = self.logged_metrics(), evaluator.reward_names(self.benchmarks)
        if self.settings.eval.grader and metrics.in_task(self.name, heldout.ACCURACY) in logged:
            names.append(heldout.REWARD)
        names += [
            f"eval/{benchmark.name}/{scores.success_of(kind)}"
            for benchmark in self.benchmarks
            for kind in (benchmark.games.description.kinds if benchmark.games else ())
        ]
        return logged + [metrics.in_task(self.name, name) for name in names]

    def laid_out(self, chosen: schema.Settings) -> "Task":
        """Returns the task with the layout of `chosen`."""
        settings = layout.of(chosen).applied(self.settings)
        benchmarks = [suite.laid_out(b, settings.rollout) for b in self.benchmarks]
        return dataclasses.replace(self, settings=settings, benchmarks=benchmarks)


def set_up(
    settings: schema.Settings,
    resumed: RunRecord | None = None,
    name: str = "",
    first: Task | None = None,
    among: overlap.Keys = frozenset(),
    parent: RunRecord | None = None,
) -> Task:
    """Sets up one task, from which `TaskSet` then takes what evaluations need.

    `first` is the run's first task, whose student and optimiser a later one shares. `among` is as
    in `PromptSet`. `parent` is the task that this one forks from.
    """
    objective = recipe.from_settings(settings.objective)
    with _with_a_way_on(resumed):
        templates.check_placeholders(settings)
    devices = jax.devices()
    sharding.make_mesh(settings.mesh, devices)  # A wrong mesh is told first.
    job = layout.job_on(devices, settings)
    memory.require_fit(layout.choose(settings, job), devices)
    benchmarks = load_benchmarks(settings)
    problems: Sequence[Problem] = ()
    if not settings.environment.name:
        problems = loading.load(settings.data, responses=settings.responses.writer == "data")
    graded = _graded(settings, problems[:_REFERENCES_SAMPLED])

    with _with_a_way_on(resumed):
        pair = _open_as_before(settings, resumed or parent, first.pair.student if first else None)
    chats = pair.student.chat, pair.teacher.chat
    sources = [(problems, graded), *((b.problems, b.coverage) for b in benchmarks)]
    for_hook = []
    if settings.responses.hook and attempts.is_covered(problems[0], graded):
        for_hook = guidance.made_up(pair.student.chat, problems[0])
    grades = attempts.try_grader(settings.eval, pair.student.chat, sources, for_hook)
    traced = fingerprint.take(objective, vocabulary=len(pair.tables.is_token_V))
    if settings.environment.name:
        data: PromptSet | GameSet = _games(settings, pair)
    else:
        data = prompt_set(problems, chats, settings, resumed, among, parent)
    job = dataclasses.replace(
        job, prompt_tokens=data.longest[0], teacher_prompt_tokens=data.longest[1]
    )
    chosen = layout.choose(settings, job)
    memory.require_fit(chosen, devices, job.prompt_tokens)
    # If the grader reads no made-up response, only real ones can try the hook.
    if settings.responses.hook and grades is not None:
        guidance.try_out(settings, problems[0], grades, chats)
    objective.check_vocabularies(differ=pair.tables.translation is not None)
    if first:
        of_optimizer = first.optimizer_fingerprint
    else:
        of_optimizer = own_optimizer.fingerprint(settings, pair.student.architecture)
    task = Task(
        name,
        settings,
        pair,
        data,
        job,
        benchmarks=[suite.tokenised(benchmark, *chats) for benchmark in benchmarks],
        graded=graded,
        objective_fingerprint=traced._asdict() if callable(settings.objective.name) else None,
        optimizer_fingerprint=of_optimizer,
        rewards=_rewards(settings, problems, graded),
    ).laid_out(chosen)
    for caveat in task.caveats():
        _log.warning(caveat)
    for member, length in zip((pair.student, pair.teacher), task.longest_prompts, strict=True):
        warn_past_context(member, length, settings.rollout.max_new_tokens, "rollout")
    return task


def prompt_set(
    problems: Sequence[Problem],
    chats: tuple[ChatFormat, ChatFormat],
    settings: schema.Settings,
    resumed: RunRecord | None,
    among: overlap.Keys,
    parent: RunRecord | None = None,
) -> PromptSet:
    """A resumed run holds out the prompts that it began with, whatever `among` is now."""
    before = resumed or parent
    if before and before.settings.data.holdout_seed == settings.data.holdout_seed:
        data = dataclasses.replace(settings.data, holdout_seed=before.holdout_seed)
        settings = dataclasses.replace(settings, data=data)
    if not resumed:
        return PromptSet(problems, *chats, settings, None, among)
    among = overlap.from_text(resumed.heldout_among)
    prompts = PromptSet(problems, *chats, settings, resumed.prompts_digest, among)
    prompts.offset = resumed.data_offset
    return prompts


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
    if not recipe.has_rewards(settings.objective):
        return covered if settings.log.accuracy or settings.responses.hook else "none"
    if not any(attempts.is_covered(problem, covered) for problem in problems):
        raise UserError(
            f"A reward needs graded responses, and nothing in {settings.data.source} is graded. "
            "Give it a column of answers (data.answer_key), or set eval.grader to a function of "
            "your own. Answers in prose also need eval.grade=True."
        )
    return covered


def _rewards(settings: schema.Settings, problems: Sequence[Problem], graded: str) -> dict[str, str]:
    """Without a reward these only measure, and a resumed run may change them."""
    hook = settings.responses.hook
    if settings.environment.name or not (hook or recipe.has_rewards(settings.objective)):
        return {}
    of_hook = {"the edit to responses.hook": grader_identity.label(hook), "eval.grade": graded}
    return {
        **(of_hook if hook else {}),
        "the edit to eval.grader": grader_identity.label(settings.eval.grader),
        "the edit to the answers of data.source": grader_identity.references_digest(
            problems, settings.eval.grader
        ),
    }


def _games(settings: schema.Settings, pair: Pair) -> GameSet:
    own, limit = settings.environment, settings.data.max_prompt_tokens
    with playing.open_pool(own, own.options) as pool:
        player = playing.Player(pool, pair.student.chat, pair.teacher.chat, own.max_turns, limit)
        player.require_a_start(training_seeds(settings.seed, 1, _STARTS_TRIED, 1))
        description, key = pool.describe(), games.key(pool, own.options)
    return GameSet(description, key, settings.seed, settings.rollout, (limit, limit))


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
