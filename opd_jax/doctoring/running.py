"""Runs the programs on any number of responses, in waves no larger than a training step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from opd_jax import hosts, sharding
from opd_jax.config import schema
from opd_jax.data.prompt_set import pad
from opd_jax.doctoring import programs
from opd_jax.doctoring.case import Case, Response
from opd_jax.models.decoder import Decoder
from opd_jax.sampling import fixed
from opd_jax.text import masks
from opd_jax.tracking import console
from opd_jax.types import PromptPair, Prompts

# Lengths are padded to a multiple of this.
_LENGTH_STEP = 32


class Runner:
    def __init__(self, case: Case, student: Decoder, teacher: Decoder | None) -> None:
        self._case, self.student, self._teacher = case, student, teacher
        self._numerics = programs.Numerics(case.setup.dtype, case.settings.mesh.attention)
        self.tables = sharding.replicate(case.setup.pair.tables, case.setup.mesh)

    def write(
        self, role: str, prompts: Sequence[Sequence[int]], samples: int, stream: int, label: str
    ) -> list[tuple[list[int], bool, np.ndarray]]:
        """Writes `samples` responses to each prompt in turn.

        Each has its ids, whether it is truncated, and the sampler's log-probabilities.
        """
        case, rollout = self._case, self._case.settings.rollout
        model, full = self.student, self.tables
        tables = full._replace(matcher=None, first_only_ids=None, translation=None)
        as_in_training = {
            "objective": schema.Objective(student_temperature=case.settings.student_temperature),
            "int8_cache": role == "student" and case.settings.precision.int8_cache,
        }
        if role == "teacher":
            assert self._teacher is not None
            model = self._teacher
            if self.tables.translation:
                own = masks.build_tables(case.teacher_tokens, case.teacher.stop_ids, schema.Mask())
                tables = sharding.replicate(own, case.setup.mesh)
        width, written = _padded(max(map(len, prompts))), []
        for wave, real in self._waves(len(prompts), samples, label):
            sampling = dataclasses.replace(
                rollout, prompts=len(wave), group_size=samples, max_new_tokens=case.cap
            )
            numbers_P = np.where(np.arange(len(wave)) < real, wave, -1).astype(np.int32)
            batch = pad([prompts[index] for index in wave], width)
            arguments = model, tables, batch, numbers_P, case.settings.seed, stream
            result = self._run(programs.write, arguments, sampling=sampling, **as_in_training)
            rows = zip(
                fixed.responses(result), result.logprobs_PGT.reshape(-1, case.cap), strict=True
            )
            written += [(ids, cut, own[: len(ids)]) for (ids, cut), own in rows][: real * samples]
        return written

    def score(self, responses: Sequence[Response], group: int, by_teacher: bool) -> None:
        """Fills in the student's scores, and the teacher's. Each `group` of them has one prompt."""
        examples = [response.example for response in responses[::group]]
        sides = [e.student_ids for e in examples], [e.teacher_ids for e in examples]
        widths = [_padded(max(map(len, side))) for side in sides]
        length = min(_padded(max(len(response.ids) for response in responses)), self._case.cap)
        for wave, real in self._waves(len(examples), group, "scoring"):
            rows = [responses[index * group + sample] for index in wave for sample in range(group)]
            prompts: list[Prompts] = [
                pad([side[index] for index in wave], width)
                for side, width in zip(sides, widths, strict=True)
            ]
            scores = self._scores(
                PromptPair(*prompts), [row.ids for row in rows], group, length, by_teacher
            )
            for place, row in enumerate(rows[: real * group]):
                at = *divmod(place, group), slice(len(row.ids))
                row.scores = {name: np.array(values[at]) for name, values in scores.items()}

    def _scores(
        self,
        prompts: PromptPair,
        responses: list[list[int]],
        group: int,
        length: int,
        by_teacher: bool,
    ) -> dict[str, np.ndarray]:
        settings, pair = self._case.settings, self._case.setup.pair
        rollout, alignment = fixed.as_rollout(responses, group, length, pair.stop_ids), None
        objective = schema.Objective(
            k=settings.objective.k,
            support=settings.objective.support,
            student_temperature=settings.student_temperature,
            teacher_temperature=settings.teacher_temperature,
        )
        own = {"objective": objective, "microbatch_tokens": settings.train.microbatch_tokens}
        # Masks change no score, so another mask needs no other program.
        tables = self.tables._replace(matcher=None, first_only_ids=None)
        if by_teacher:
            written = np.asarray(rollout.ids_PGT), np.asarray(rollout.lengths_PG)
            alignment = pair.aligner and pair.aligner(*written)
            arguments = self.student, self._teacher, tables, prompts, rollout, alignment
            scores, alignment = self._run(programs.compare, arguments, **own)
        else:
            scores = self._run(
                programs.read, (self.student, tables, prompts.student, rollout), **own
            )
        masked = self.tables, rollout._replace(entropy_PGT=scores["student_entropy"]), alignment
        kept_PGT = self._run(programs.loss_mask, masked, top_entropy=settings.mask.top_entropy)
        compared_PGT = alignment.is_compared_T if alignment else np.ones_like(kept_PGT)
        return scores | {
            "loss_mask": kept_PGT,
            "is_compared": compared_PGT,
            "is_trained": kept_PGT & compared_PGT,
        }

    def _waves(self, prompts: int, group: int, label: str) -> Iterator[tuple[np.ndarray, int]]:
        """The prompts of each, and how many of them are not there just to fill it."""
        most = max(self._case.settings.rollout.rows // group, 1)
        size = -(-prompts // -(-prompts // most))
        with closing(console.EvalProgress()) as progress:
            for first in range(0, prompts, size):
                progress.show(label, first, prompts)
                yield (first + np.arange(size)).clip(max=prompts - 1), min(size, prompts - first)

    def _run(self, function: Callable[..., Any], arguments: Sequence[Any], **numerics: Any) -> Any:
        mesh = self._case.setup.mesh
        jitted = programs.jitted(function, self._numerics._replace(**numerics), mesh)

        def run() -> Any:
            with jax.set_mesh(mesh):
                # A copy: on a CPU, a view would keep the device's array alive.
                return jax.tree.map(np.array, jitted(*arguments))

        hosts.stop_if_asked()
        return hosts.interruptible(run)


def _padded(length: int) -> int:
    return length + -length % _LENGTH_STEP
