"""This keeps what any evaluation scores out of all training.

A run's record lists what it left out. A resumed run leaves out exactly that, so its order never
changes, and it is refused if an evaluation now needs more.
"""

import dataclasses
import datetime
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from opd_jax.config import schema, validation
from opd_jax.data import loading, overlap
from opd_jax.data.game_set import GameSet
from opd_jax.data.overlap import Keys, Reserved
from opd_jax.data.prompt_set import PromptSet
from opd_jax.errors import UserError
from opd_jax.evaluation import games, suite
from opd_jax.models import pair
from opd_jax.setup.task import Task, load_benchmarks, prompt_set
from opd_jax.workdir import migrations
from opd_jax.workdir.record import TRAIN_ON, RunRecord

_log = logging.getLogger(__name__)

HELD_OUT = "the held-out prompts"
ON_PURPOSE = "To train on it on purpose, set eval.allow_training=True."


def separate(
    tasks: Mapping[str, Task], resumed: RunRecord | None, by_others: Reserved
) -> dict[str, Task]:
    """Takes out of each task's training what any task evaluates on, or any other stage."""
    reserved = evaluated_by(tasks)
    for name, task in tasks.items():
        is_finite = isinstance(task.data, GameSet) and task.data.key
        if is_finite and not task.settings.eval.every and not resumed:
            # The `eval` command would play them.
            with validation.about_task(name):
                reserved |= Reserved(games=games.find_shared(task.settings))
    reserved |= by_others
    separated = {}
    for name, task in tasks.items():
        before = resumed and resumed.of_task(name)
        with validation.about_task(name):
            if isinstance(task.data, GameSet):
                task = dataclasses.replace(task, data=_without_games(task.data, reserved, before))
            elif before:
                _leave_out_as_before(task.data, task.pair, reserved, before)
            else:
                _leave_out(task.data, task.settings.data.source, reserved)
        separated[name] = task
    return separated


def evaluated_by(tasks: Mapping[str, Task]) -> Reserved:
    reserved = Reserved()
    for name, task in tasks.items():
        reserved |= _of_task(name, task.data.heldout_keys, task.benchmarks)
    return reserved


def reserved_by(
    settings: schema.Settings,
    among: Keys = frozenset(),
    begun: RunRecord | None = None,
    must_fill: bool = False,
) -> Reserved:
    """Returns what training with these settings evaluates on. It opens only what decides that.

    `among` is as in `PromptSet`. With `must_fill`, more prompts are held out if it has too few.
    """
    reserved, student = Reserved(), None
    for name, own in validation.by_task(settings).items():
        heldout, before = Keys(), begun and begun.of_task(name)
        with validation.about_task(name):
            benchmarks = load_benchmarks(own)
            if own.holdout:
                problems = loading.load(own.data, responses=own.responses.writer == "data")
                student, teacher = pair.open_members(own, {}, datetime.date.today(), student)
                for member in (student, teacher):
                    pair.check_tokenizer(member)
                chats = student.chat, teacher.chat
                prompts = prompt_set(problems, chats, own, before, among)
                heldout = prompts.heldout_keys
                if must_fill and len(prompts.heldout) < own.holdout:
                    heldout |= PromptSet(problems, *chats, own).heldout_keys
        reserved |= _of_task(name, heldout, benchmarks)
    return reserved


def _of_task(name: str, heldout: Keys, benchmarks: Sequence[suite.Benchmark]) -> Reserved:
    reserved = Reserved(
        {HELD_OUT: heldout} if heldout else {},
        {f"the benchmark {b.name}": b.reserved for b in benchmarks if b.reserved},
        {b.games.key: b.games.reserved for b in benchmarks if b.games and b.games.reserved},
    )
    return reserved.of(f"the task {name}") if name else reserved


def by_cause(keys_N2: np.ndarray, reserved: Reserved) -> dict[str, int]:
    """Counts the problems that are reserved, each under the first name that holds it."""
    counts = {}
    for name, wanted in reserved.problems.items():
        is_found_N = overlap.among(keys_N2, wanted)
        counts[name], keys_N2 = int(is_found_N.sum()), keys_N2[~is_found_N]
    return {name: count for name, count in counts.items() if count}


def listing(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} in {name}" for name, count in counts.items())


def ways_out(counts: Mapping[str, int], reserved: Reserved) -> str:
    """Says how to stop reserving the problems that were counted."""
    ways = []
    if counts.keys() & reserved.benchmarks.keys():
        ways.append(
            "Remove that benchmark from eval.sources, or score it all the same with "
            "eval.allow_training=True."
        )
    if counts.keys() & reserved.heldout.keys():
        ways.append("Where they are held out, lower data.holdout, or set it to 0.")
    return " ".join(ways)


def _leave_out(prompts: PromptSet, source: str, reserved: Reserved) -> None:
    counts = by_cause(prompts.training_keys(reserved.keys), reserved)
    if sum(counts.values()) == len(prompts.training):
        raise UserError(
            f"Nothing in {source} is left to train on, since evaluations have its problems: "
            f"{listing(counts)}. {ways_out(counts, reserved)}"
        )
    copies = prompts.left_out
    prompts.leave_out(reserved.keys)
    if prompts.left_out:
        has_benchmark = bool(counts.keys() & reserved.benchmarks.keys())
        _log.log(
            logging.WARNING if has_benchmark else logging.INFO,
            "Left %s problems of %s out of training, since evaluations have them: %s.%s",
            f"{prompts.left_out:,}",
            source,
            listing(counts | ({"copies of held-out prompts": copies} if copies else {})),
            f" {ON_PURPOSE}" if has_benchmark else "",
        )


def _leave_out_as_before(
    prompts: PromptSet, both: pair.Pair, reserved: Reserved, before: RunRecord
) -> None:
    prompts.leave_out(overlap.from_text(before.left_out))
    if prompts.digest() != before.prompts_digest:
        # Otherwise the data has changed, and the comparison of the two records says so.
        models = both.student.source, both.teacher.source
        migrations.require_same_prompts(prompts, models, before.prompts_digest, TRAIN_ON)
    elif counts := by_cause(prompts.training_keys(reserved.keys), reserved):
        # What a run holds out cannot change once it has begun.
        raise leak(counts, ways_out(counts, Reserved(benchmarks=reserved.benchmarks)))
    elif prompts.left_out:
        _log.info("As when the run began, %d problems are left out of training.", prompts.left_out)


def leak(counts: Mapping[str, int], way_out: str) -> UserError:
    return UserError(
        f"This run has been training on problems that evaluations have: {listing(counts)}. "
        "Leaving them out now would change its order, and would not make those scores fair. "
        + f"{way_out} {TRAIN_ON}".lstrip()
    )


def _without_games(own: GameSet, reserved: Reserved, before: RunRecord | None) -> GameSet:
    count, total = reserved.games.get(own.key, 0), own.description.games
    if before and before.prompts_digest == own.description.digest:
        require_games_unplayed(count, before)
        count = before.heldout_games
    if total and count >= total:
        raise UserError(
            f"Evaluations play all {total} games of {own.description.name}, so none is left to "
            f"train on. Give them others with environment.eval_options. {ON_PURPOSE}"
        )
    if count:
        _log.warning(
            "%d of the %d games of %s are left out of training, for evaluation. To train on all, "
            "give evaluation its own with environment.eval_options.",
            *(count, total, own.description.name),
        )
    return dataclasses.replace(own, heldout_games=count)


def require_games_unplayed(count: int, before: RunRecord) -> None:
    if count > before.heldout_games:
        raise UserError(
            f"Evaluation would play {count} games, and this run has kept only "
            f"{before.heldout_games} of them out of training. Set environment.eval_games="
            f"{before.heldout_games}, give evaluation other games with environment.eval_options, "
            f"or score these all the same with eval.allow_training=True. {TRAIN_ON}"
        )
