"""Each of `eval.sources` becomes a benchmark, which has its problems and its own settings."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from opd_jax import hosts
from opd_jax.config import schema, templates, validation
from opd_jax.data import attempts, loading, overlap
from opd_jax.data.examples import Example, Limits, tokenise
from opd_jax.data.problem import Problem
from opd_jax.errors import UserError, suggestion
from opd_jax.evaluation.folder import HELD_OUT, SAMPLING
from opd_jax.evaluation.games import Games, find
from opd_jax.evaluation.scores import MEAN
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

# These name other files and metrics of an evaluation.
_TAKEN = (HELD_OUT, MEAN)
# The source that an environment's games are.
EPISODES = "episodes"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    problems: Sequence[Problem]
    sampling: schema.Sampling
    settings: schema.Eval
    # Set by `tokenised`: the problems that are within the limit on length.
    examples: Sequence[Example] = ()
    # In place of problems.
    games: Games | None = None
    # The keys of the problems that training must leave out.
    reserved: overlap.Keys = frozenset()

    @property
    def size(self) -> int:
        return self.games.count if self.games else len(self.examples)

    @functools.cached_property
    def coverage(self) -> attempts.Coverage:
        return attempts.coverage(self.problems, self.settings)

    def grades(self, problem: Problem) -> bool:
        return attempts.is_covered(problem, self.coverage)

    @property
    def is_graded(self) -> bool:
        problems = [example.problem for example in self.examples] or self.problems
        return bool(self.games) or any(map(self.grades, problems))


def load(settings: schema.Settings) -> list[Benchmark]:
    templates.check_placeholders(settings)
    named: dict[str, str] = {}
    for source in dict.fromkeys(loading.split(settings.eval.sources)):
        # A dot would nest in a config key, and some file systems ignore case.
        name = base = loading.short_name(source).replace(".", "_")
        while name.lower() in (
            *_TAKEN,
            *[EPISODES] * bool(settings.environment.name),
            *map(str.lower, named),
        ):
            name = f"{base}_{len(named) + 1}" if name == base else f"{name}_"
        named[name] = source
    for name in settings.eval.per_source:
        if name not in named:
            fix = suggestion(name, named) if named else "Set eval.sources."
            raise UserError(f"eval.per_source.{name} names none of eval.sources. {fix}")
    return [_load(name, source, settings) for name, source in named.items()]


def of_environment(settings: schema.Settings) -> list[Benchmark]:
    """Returns the environment's games as one more source, if there are any to play."""
    if not settings.environment.name or not settings.environment.eval_games:
        return []
    own, games = settings.eval, find(settings)
    if not games.count:
        raise UserError(
            f"{games.description.name} has a single game, which training and evaluation cannot "
            "both have. Set environment.eval_games=0, or eval.allow_training=True to score it."
        )
    limit = own.max_prompt_tokens or settings.data.max_prompt_tokens
    own = dataclasses.replace(own, max_prompt_tokens=limit)
    return [Benchmark(EPISODES, (), _sampling(settings.rollout, own), own, games=games)]


def _sampling(rollout: schema.Sampling, own: schema.Eval) -> schema.Sampling:
    changes = {key: getattr(own, key) for key in SAMPLING if getattr(own, key) is not None}
    rows = own.batch_size or rollout.rows
    return dataclasses.replace(
        rollout,
        prompts=max(1, rows // own.samples),
        group_size=own.samples,
        slots=own.batch_size or rollout.slots or rows,
        ignore_stop=False,
        **changes,
    )


def laid_out(benchmark: Benchmark, rollout: schema.Sampling) -> Benchmark:
    """Decodes with the slots and the tensor degree that have been chosen for `rollout`."""
    return dataclasses.replace(benchmark, sampling=_sampling(rollout, benchmark.settings))


def _load(name: str, source: str, settings: schema.Settings) -> Benchmark:
    own = validation.source_settings(settings.eval, name)
    template = own.template or settings.data.template
    # A data set's own instruction goes only where a template brings another.
    instructs = bool(templates.fill(template, "", {}).strip())
    # What the student does not read in training, it does not read here.
    hidden = settings.data.ignore_columns + settings.data.privileged_columns
    data = schema.Data(
        source=source,
        template=template,
        prompt_key=own.prompt_key,
        answer_key=own.answer_key,
        ignore_columns=own.ignore_columns + hidden,
        drop_duplicates=own.drop_duplicates,
        strip_instruction=instructs if own.strip_instruction is None else own.strip_instruction,
    )
    problems = loading.load(data, "eval.sources", default_split="test")
    # All of a benchmark stays fit to be scored later, unless it is training's own source.
    is_cut = own.max_problems and source in loading.split(settings.data.source)
    rows = slice(own.max_problems if is_cut else None)
    reserved = (
        overlap.Keys() if own.allow_training else overlap.identifying(overlap.keys(problems), rows)
    )
    if 0 < own.max_problems < len(problems):
        problems = [problems[index] for index in range(own.max_problems)]

    sampling = _sampling(settings.rollout, own)
    if sampling.temperature == 0 and own.samples > 1:
        _log.warning("%s is decoded greedily, so its %d samples will be alike.", name, own.samples)
    if own.grade is None and attempts.coverage(problems, own) == "none":
        _log.warning(
            "The references of %s are mostly prose, so it is not graded. To grade it, set "
            "eval.grader, or eval.per_source.%s.grade=True.",
            *(name, name),
        )
    limit = own.max_prompt_tokens or settings.data.max_prompt_tokens
    own = dataclasses.replace(own, max_prompt_tokens=limit)
    return Benchmark(name, problems, sampling, own, reserved=reserved)


def tokenised(benchmark: Benchmark, student: ChatFormat, teacher: ChatFormat | None) -> Benchmark:
    """The teacher reads only the prompts of a benchmark that has nothing to grade."""
    if benchmark.games:
        return benchmark
    reader = teacher if teacher and not benchmark.is_graded else student
    limits = Limits.of(benchmark.settings.max_prompt_tokens or 0, student, reader, "eval")
    examples = tokenise(list(benchmark.problems), student, reader, hosts.Channel("benchmarks"))
    kept = [example for example in examples if example.fits(limits)]
    if not kept:
        raise UserError(
            f"Every prompt of {benchmark.name} is longer than {limits.name}. {limits.fix}"
        )
    if len(kept) < len(examples):
        _log.warning(
            "%d of the %d problems of %s are longer than %s, and are left out of its scores. "
            "The longest has %d tokens. %s",
            *(len(examples) - len(kept), len(examples), benchmark.name, limits.name),
            *(max(max(example.lengths) for example in examples), limits.fix),
        )
    return dataclasses.replace(benchmark, examples=kept)
