"""Both models score `doctor`'s responses, with no gradient and a chunk of logits at a time."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import hosts
from opd_jax.compiling import Program
from opd_jax.data.examples import prompt_pair
from opd_jax.doctoring import thresholds
from opd_jax.doctoring.case import Case, Specimen
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import inputs
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution, floored, logsumexp
from opd_jax.packing import Packing, Packs, packed
from opd_jax.step import signals
from opd_jax.step.score import Scorer, read, shared_only, student_head
from opd_jax.step.spec import ScoreSpec
from opd_jax.text import masks, translation
from opd_jax.text.masks import TokenTables
from opd_jax.tracking import console
from opd_jax.types import Batch, Rows

# By name, [R, T, ...] each.
Scores = dict[str, jax.Array]

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
_LENGTH_STEP = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spec(ScoreSpec):
    k: int
    support: str
    top_entropy: float


def padded(length: int) -> int:
    """Rounds a length up, so that similar runs share their programs."""
    return length + -length % _LENGTH_STEP


def support_sizes(k: int, vocabulary: int) -> list[int]:
    """Returns the values of K at which the support's mass is measured."""
    return sorted({min(size, vocabulary) for size in (*_SIZES, k)})


def score(
    case: Case,
    student: Decoder,
    teacher: Decoder,
    tables: TokenTables,
    responses: Sequence[Specimen],
    group: int,
    by_teacher: bool,
) -> None:
    """Fills in the student's scores, and the teacher's. Each `group` has one prompt."""
    task, own = case.task, case.task.method.spec
    spec = _Spec(
        own.backend,
        Packing(case.settings.train.microbatch_tokens),
        own.student_temperature,
        own.teacher_temperature,
        k=own.objective.settings.k,
        support=own.objective.settings.support,
        top_entropy=own.top_entropy,
    )
    examples = [response.example for response in responses[::group]]
    ours, theirs = (padded(max(side)) for side in zip(*(e.lengths for e in examples), strict=True))
    length = min(padded(max(len(response.ids) for response in responses)), case.cap)
    wave = case.sampling(len(examples), group).prompts
    with closing(console.EvalProgress()) as progress:
        for first in range(0, len(examples), wave):
            hosts.stop_if_asked()
            progress.show("scoring", first, len(examples))
            chosen = responses[first * group : (first + wave) * group]
            rows = Rows.of([r.ids for r in chosen], group, length, ()).padded(wave * group)
            if by_teacher and task.pair.aligner:
                rows = task.pair.aligner(rows)
            batch = Batch(prompt_pair(examples[first : first + wave], (ours, theirs), wave), rows)
            arguments = student, teacher if by_teacher else None, tables, batch
            scores = Program(_scores, spec, task.mesh, arguments).run()
            for row, response in enumerate(chosen):
                response.scores = {
                    name: x[row, : len(response.ids)].copy() for name, x in scores.items()
                }


def _scores(
    spec: _Spec, student: Decoder, teacher: Decoder | None, tables: TokenTables, batch: Batch
) -> Scores:
    if teacher is None:
        rows = read(spec, student, tables, batch)
        scores = {"student_logprobs": rows.logprobs_RT, "student_entropy": rows.entropy_RT}
    else:
        rows = translation.aligned(batch.rows, tables.translation)
        scores = _compare(spec, student, teacher, tables, Batch(batch.prompts, rows))
    kept_RT = masks.loss_mask(
        tables, rows._replace(entropy_RT=scores["student_entropy"]), spec.top_entropy
    )
    compared_RT = rows.alignment.is_compared_RT if rows.alignment else jnp.ones_like(kept_RT)
    return scores | {
        "loss_mask": kept_RT,
        "is_compared": compared_RT,
        "is_trained": kept_RT & compared_RT,
    }


def _compare(
    spec: _Spec, student: Decoder, teacher: Decoder, tables: TokenTables, batch: Batch
) -> Scores:
    """Compares at the loss's temperatures and with its merged stop tokens.

    As in the training signals, a span of different tokenizers has its `gap` at its first position.
    """
    dtype, size = spec.backend.dtype, len(tables.is_token_V)
    own, scorer, rows = (
        student_head(student, tables, dtype),
        Scorer(spec, tables, teacher),
        batch.rows,
    )
    is_shared_V = shared_only(own, tables).is_token_V

    def stopping(model: Distribution) -> jax.Array:
        stops_MV = jnp.where(tables.is_stop_V, model.logits_MV[:, :size], -jnp.inf)
        return floored(logsumexp(stops_MV) - model.normaliser_M)

    def of_chunk(chunk: tuple[jax.Array, jax.Array, jax.Array]) -> Scores:
        student_MD, teacher_MD, ids_M = chunk
        p = whole = Distribution.of(head.logits(own, student_MD, spec.student_temperature))
        q = Distribution.of(
            head.logits(scorer.heads["teacher"], teacher_MD, spec.teacher_temperature)
        )
        teachers_MW = q.logits_MV
        if tables.translation:
            p = Distribution.of(jnp.where(is_shared_V, whole.logits_MV, -jnp.inf))
            teachers_MW = head.logits(scorer.own_head, teacher_MD)
        both, events_M = inputs.of_vocabulary(p, q, size), head.event_ids(own, ids_M)
        return _on_supports(p, q, spec, size) | {
            "student_logprobs": whole.at_token(events_M),
            "teacher_logprobs": q.at_token(events_M),
            "student_entropy": whole.entropy(),
            "kl": inputs.never_negative(inputs.kl(both["log_p_all"], both["log_q_all"])),
            "stop_gap": stopping(p) - stopping(q),
            # In the teacher's ids.
            "favourite": teachers_MW.argmax(-1),
        }

    def of_packs(packs: Packs) -> Scores:
        student_BCD, targets = (
            packs.student.responses(student(packs.student, dtype)),
            scorer.read(rows, packs),
        )
        arrays_BC = student_BCD, targets.hidden_D["teacher"], packs.student.take(rows.ids_RT)
        scores = packs.map_positions(of_chunk, arrays_BC)
        return scores | ({"teacher_logprobs": targets.span_logprob} if rows.alignment else {})

    scores = packed(of_packs, batch, spec.packing)
    log_p_RT = scores["student_logprobs"]
    if rows.alignment and rows.alignment.span_RT is not None:
        log_p_RT = chunks.sum_into(log_p_RT, rows.alignment.span_RT, log_p_RT.shape[1])
    return scores | {"gap": floored(log_p_RT) - floored(scores["teacher_logprobs"])}


def _on_supports(
    student: Distribution, teacher: Distribution, spec: _Spec, vocabulary: int
) -> Scores:
    """Returns the signals at the run's K, and [M, J]: each model's mass on supports of J sizes."""
    sizes = support_sizes(spec.k, vocabulary)
    ours_MK, theirs_MK = (topk.sharded_top_k(m.logits_MV, sizes[-1])[1] for m in (student, teacher))
    ranks_K, sizes_J1 = np.arange(sizes[-1]), np.array(sizes)[:, None]
    # The student's rank of each of the teacher's tokens.
    our_ranks_MK = jnp.where(theirs_MK[..., None] == ours_MK[:, None], ranks_K, sizes[-1]).min(-1)
    in_top_JK = ranks_K < sizes_J1
    in_both_MJK = in_top_JK & (our_ranks_MK[:, None] < sizes_J1)

    def masses(model: Distribution) -> Scores:
        # Past the last token, an id is padding.
        at_ours_M1K, at_theirs_M1K = (
            jnp.where(ids_MK < vocabulary, jnp.exp(model.at(ids_MK)), 0)[:, None]
            for ids_MK in (ours_MK, theirs_MK)
        )
        on = {
            "student": (at_ours_M1K * in_top_JK).sum(-1),
            "teacher": (at_theirs_M1K * in_top_JK).sum(-1),
            "intersection": (at_theirs_M1K * in_both_MJK).sum(-1),
        }
        return on | {"union": on["student"] + on["teacher"] - on["intersection"]}

    top_MK, ours = theirs_MK[:, : spec.k], masses(student)
    usual = sizes.index(min(thresholds.AGREEMENT_K, vocabulary))
    log_p_MK, log_q_MK = (
        floored(jax.nn.log_softmax(floored(model.at(top_MK)))) for model in (student, teacher)
    )
    return signals.compare(
        student, signals.Probed(top_MK, teacher.at(top_MK), teacher.entropy())
    ) | {
        "kl_on_support": inputs.kl(log_p_MK, log_q_MK),
        "student_mass_by_k": ours[spec.support],
        "teacher_mass_by_k": masses(teacher)[spec.support],
        "mass_on_teachers_top": ours["teacher"][:, usual],
        "mass_on_own_top": ours["student"][:, usual],
    }
