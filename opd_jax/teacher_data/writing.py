"""In the `write` command, the teacher answers `data.source`, and its good responses become data."""

import dataclasses
import datetime
import functools
import hashlib
import itertools
import logging
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from opd_jax import hosts
from opd_jax.config import methods, schema, templates, validation
from opd_jax.data import encoding, loading, overlap
from opd_jax.data.examples import Example, Limits
from opd_jax.data.overlap import Reserved
from opd_jax.data.problem import Problem
from opd_jax.data.problem_table import ProblemTable
from opd_jax.errors import UserError, redacted
from opd_jax.evaluation import evaluator
from opd_jax.grading import GraderPool
from opd_jax.models import pair
from opd_jax.ops import backends, chunks
from opd_jax.setup import devices, separation, task
from opd_jax.setup.devices import session
from opd_jax.teacher_data import write_folder
from opd_jax.teacher_data.filters import REASONS, Filters
from opd_jax.teacher_data.write_folder import JsonRows, WriteFolder
from opd_jax.tracking import console
from opd_jax.workdir import lock
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir import record as records

_log = logging.getLogger(__name__)

_TOKENISED_AT_ONCE = 2048
_PROMPTS_IN_DIGEST = 16
_SAMPLING_KEYS = ("group_size", "max_new_tokens", "temperature", "top_p", "top_k")
_COUNTS = ("problems", "problems_kept", "responses", "graded", "kept")


@dataclasses.dataclass(frozen=True)
class WriteResult:
    """This is what `write_responses` returns.

    Attributes:
        path: The file of responses that were kept.
        metrics: Statistics of the responses.
    """

    path: Path
    metrics: dict[str, float]


def write_responses(
    config: ConfigDict | Mapping[str, Any], workdir: str | Path | None = None
) -> WriteResult:
    """Has the teacher answer each problem `rollout.group_size` times, and returns a `WriteResult`.

    The same call continues after an interruption. Changing the filters under `write` samples
    nothing again.
    """
    settings = validation.resolve(config, needs_teacher=False)
    return run(settings, workdirs.locate(workdir, settings.origin))


def run(settings: schema.Settings, workdir: Path, reserved: Reserved | None = None) -> WriteResult:
    """Unless stages say what is `reserved`, it is what `train` would evaluate on."""
    _check(settings)
    with session(workdir), GraderPool(settings.eval.grader, settings.eval.grade_seconds) as graders:
        records.require_hosts_settings_agree(settings)
        problems = loading.load(settings.data)
        with lock.held(workdir):
            folder = WriteFolder(workdir)
            reserved = reserved or _reserved_by_training(settings, len(problems), folder)
            teacher = _open_teacher(settings.teacher, folder.record)
            samples = _Samples(settings, problems, teacher, folder)
            filters = Filters(settings, problems, samples.count, teacher.chat)
            inputs, identity = samples.inputs(), filters.identity()
            records.require_hosts_agree(inputs | identity)
            folder.require_same(inputs, settings.teacher.model)
            samples.leave_out(reserved)
            if not (metrics := folder.metrics_for(identity)):
                filters.try_grader()
                date = teacher.chat.date.isoformat()
                record: dict[str, Any] = {
                    "model": redacted(settings.teacher.model),
                    "date": date,
                    "inputs": inputs,
                }
                record["left_out"] = overlap.as_text(samples.left_out_keys)
                folder.save_record(record)
                metrics = _fill(folder, samples, filters, graders)
                folder.save_record(record | {"filters": identity, "metrics": metrics})
        _report(metrics, folder, samples.limits)
        return WriteResult(folder.kept, metrics)


def _reserved_by_training(
    settings: schema.Settings, problems: int, folder: WriteFolder
) -> Reserved:
    # The data has no responses yet, whichever writer the config names.
    training = dataclasses.replace(settings, responses=schema.Responses())
    # What is held out was settled by the first samples, and data too small to train on has none.
    if folder.record or problems <= settings.holdout:
        training = dataclasses.replace(training, data=dataclasses.replace(settings.data, holdout=0))
    return separation.reserved_by(training)


def _check(settings: schema.Settings) -> None:
    if settings.stages:
        raise UserError("This config has stages. Use train, which also runs those that write.")
    if settings.tasks:
        raise UserError(
            f"write takes one teacher and one data.source, and this config has tasks "
            f"({', '.join(settings.tasks)}). Run it for each with a config without tasks."
        )
    if settings.environment.name:
        raise UserError(
            "write answers the problems of data.source, and does not play an environment. "
            "Leave environment.name empty."
        )
    # How the student will train on the responses is no matter yet.
    data = dataclasses.replace(settings.data, response_key="")
    methods.check(schema.Settings(student=settings.student, teacher=settings.teacher, data=data))
    templates.check_placeholders(settings)


def _open_teacher(settings: schema.Teacher, record: Mapping[str, Any]) -> pair.Member:
    """Opens the teacher at the hub's commit and on the date of the samples so far."""
    is_same = record.get("model") in (settings.model, redacted(settings.model))
    revision = record["inputs"].get(write_folder.TEACHER) if is_same else None
    date = record.get("date") or hosts.from_first(datetime.date.today().isoformat)
    teacher = pair.open_member("teacher", settings, revision, datetime.date.fromisoformat(date))
    if not teacher.chat.tokenizer.chat_template:
        _log.info("The teacher has no chat template, so its prompts are plain text.")
    pair.check_tokenizer(teacher)
    return teacher


@dataclasses.dataclass
class _Samples:
    """This gives the teacher's responses a batch at a time: the saved ones, and then new ones."""

    settings: schema.Settings
    problems: Sequence[Problem]
    teacher: pair.Member
    folder: WriteFolder
    # The problems that are not answered, by their places and by their keys.
    left_out: Collection[int] = ()
    left_out_keys: overlap.Keys = frozenset()

    @functools.cached_property
    def count(self) -> int:
        return min(self.settings.write.max_problems or len(self.problems), len(self.problems))

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits.of(self.settings.data.max_prompt_tokens, self.teacher.chat, self.teacher.chat)

    def leave_out(self, reserved: Reserved) -> None:
        """What was left out before stays so, since saved batches have no room for it."""
        keys_M2 = overlap.keys(self.problems)
        keys_N2 = keys_M2[: self.count]
        before = overlap.from_text(self.folder.record.get("left_out", ""))
        is_out_N = overlap.among(keys_N2, reserved.keys | before)
        counts = separation.by_cause(keys_N2, reserved)
        if (is_out_N & ~overlap.among(keys_N2, before)).any():
            saved = self.folder.saved_batches(self.settings.rollout.group_size)
            answered = sorted(
                {r["index"] for rows in saved for r in rows if r["index"] < self.count}
            )
            if leaked := separation.by_cause(keys_N2[answered], reserved):
                raise UserError(
                    f"{self.folder.kept.parent} holds responses to problems that evaluations have: "
                    f"{separation.listing(leaked)}. {separation.ways_out(leaked, reserved)} "
                    "Or write again in another --workdir. This one is as it was."
                )
        if is_out_N.all():
            raise UserError(
                f"No problem is left to answer, since evaluations have them all. Raise "
                f"write.max_problems. {separation.ways_out(counts, reserved)}"
            )
        self.left_out = set(np.flatnonzero(is_out_N).tolist())
        # Of all problems, since write.max_problems may rise.
        self.left_out_keys = before | reserved.keys.intersection(keys_M2.ravel().tolist())
        if self.left_out:
            _log.info(
                "%d problems get no response, so that no student trains on what is evaluated: %s.",
                *(len(self.left_out), separation.listing(counts) or "as when the writing began"),
            )

    def inputs(self) -> dict[str, Any]:
        """Returns all that decides the samples. A key with a space is a digest's, for messages."""
        own, table = self.settings, ProblemTable.of(self.problems)
        prompts = np.asarray(table.prompt_keys, "<u8").tobytes() + table.columns_digest()
        first = self._tokenised(self.problems[:_PROMPTS_IN_DIGEST])
        chat_keys = ("system_prompt", "template", "template_kwargs", "strip_think")
        return {
            "seed": own.seed,
            "precision.compute": str(backends.compute_dtype(own.precision, jax.devices()[0])),
            **{f"rollout.{key}": getattr(own.rollout, key) for key in _SAMPLING_KEYS},
            **{f"teacher.{key}": getattr(own.teacher, key) for key in chat_keys},
            "data.template": own.data.template,
            "data.max_prompt_tokens": own.data.max_prompt_tokens,
            write_folder.TEACHER: self.teacher.source.revision(),
            "the stop tokens": self.teacher.stop_ids,
            "the problems": hashlib.sha256(prompts).hexdigest(),
            "the prompts' tokens": evaluator.digest([example.student_ids for example in first]),
        }

    def batches(self) -> Generator[JsonRows, None, None]:
        samples, sampled, start = self.settings.rollout.group_size, 0, 0
        for rows in self.folder.saved_batches(samples):
            if wanted := [row for row in rows if row["index"] < self.count]:
                yield wanted
            sampled, start = sampled + len(rows) // samples, rows[-1]["index"] + 1
            if start >= self.count:
                return
        yield from self._new_batches(start, sampled)

    def _new_batches(self, start: int, sampled: int) -> Iterator[JsonRows]:
        """`sampled` numbers the problems for their randomness, whatever the batches' size."""
        size = chunks.even_size(self.count, self.settings.rollout.prompts)
        rollout = dataclasses.replace(self.settings.rollout, prompts=size)
        fitting, limit = self._fitting(start, self.count), self.limits.teacher
        batch = list(itertools.islice(fitting, size))
        if not batch and sampled:
            return
        if not batch:
            raise UserError(f"Every prompt is longer than {self.limits.name}. {self.limits.fix}")
        first = self._fitting(0, min(self.count, _TOKENISED_AT_ONCE))
        usual = max((len(example.student_ids) for _, example in first), default=limit)
        task.warn_past_context(self.teacher, usual, rollout.max_new_tokens, "rollout")
        if rollout.group_size > 1 and not rollout.temperature:
            _log.warning("Greedy responses to a problem are alike. Set rollout.group_size=1.")
        _log.info(
            "%s writes from problem %d of %d", self.teacher.source.name, start + 1, self.count
        )

        own = self.settings
        with (
            devices.responding(self.teacher, rollout, own.seed, own.mesh, own.precision) as respond,
            closing(console.EvalProgress()) as bar,
        ):
            while batch:
                indices, examples = zip(*batch, strict=True)
                bar.show("write", indices[0], self.count)
                # A longer prompt than the first ones doubles the padding: few shapes compile.
                doublings = ((max(len(e.student_ids) for e in examples) - 1) // usual).bit_length()
                responses = respond(
                    [e.student_ids for e in examples], min(usual << doublings, limit), sampled
                )
                rows = [
                    {
                        "index": indices[place // rollout.group_size],
                        "response_ids": ids,
                        "truncated": truncated,
                    }
                    for place, (ids, truncated) in enumerate(responses)
                ]
                self.folder.save_batch(sampled, rows)
                yield rows
                sampled, batch = sampled + len(batch), list(itertools.islice(fitting, size))

    def _fitting(self, start: int, stop: int) -> Iterator[tuple[int, Example]]:
        for first in range(start, stop, _TOKENISED_AT_ONCE):
            examples = self._tokenised(self.problems[first : min(first + _TOKENISED_AT_ONCE, stop)])
            for index, example in enumerate(examples, first):
                if example.fits(self.limits) and index not in self.left_out:
                    yield index, example

    def _tokenised(self, problems: Sequence[Problem]) -> list[Example]:
        encoded = encoding.prompts(self.teacher.chat, problems)
        return [Example(p, ids, ids) for p, ids in zip(problems, map(tuple, encoded), strict=True)]


def _fill(
    folder: WriteFolder, samples: _Samples, filters: Filters, graders: GraderPool
) -> dict[str, float]:
    """Writes both files. An earlier file of responses gives way only to one that has some."""
    counts = filters.counts
    with write_folder.replacing(folder.kept) as kept, closing(samples.batches()) as batches:
        with write_folder.replacing(folder.dropped) as dropped:
            for batch in filters(batches, graders):
                write_folder.add_rows(kept, batch.kept)
                write_folder.add_rows(dropped, batch.dropped)
        if not counts["kept"]:
            causes = [
                f"{counts[f'dropped_{reason}']:,} {reason} ({fix})"
                for reason, fix in REASONS.items()
                if counts[f"dropped_{reason}"]
            ]
            raise UserError(
                f"No response was kept: {'; '.join(causes)}. They are in {folder.dropped}. "
                "A change to write.* filters them again. Other sampling needs another --workdir."
            )
    names = (*_COUNTS, *(f"dropped_{reason}" for reason in REASONS))
    metrics: dict[str, float] = {f"write/{name}": counts[name] for name in names}
    left_out = len(samples.left_out)
    skipped = samples.count - counts["problems"] - left_out
    metrics |= filters.rewards.named("write/")
    return metrics | {"write/skipped": skipped, "write/left_out": left_out}


def _report(metrics: Mapping[str, float], folder: WriteFolder, limits: Limits) -> None:
    counts = {name.removeprefix("write/"): count for name, count in metrics.items()}
    if counts["skipped"]:
        _log.warning("Skipped %d prompts that are longer than %s.", counts["skipped"], limits.name)
    if means := [f"{name} {x:.3f}" for name, x in counts.items() if name.startswith("reward")]:
        _log.info("The graded responses' means: %s.", ", ".join(means))
    dropped = [f"{n:,} {reason}" for reason in REASONS if (n := counts[f"dropped_{reason}"])]
    _log.info(
        "Kept %(kept)d of %(responses)d responses, to %(problems_kept)d of %(problems)d problems; "
        "%(graded)d were graded. Dropped: %(dropped)s. The data is in %(path)s",
        counts | {"dropped": ", ".join(dropped) or "none", "path": folder.kept},
    )
