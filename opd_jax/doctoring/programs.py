"""What runs on the devices. Nothing here takes a gradient, or holds more than a chunk of logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax.config import schema
from opd_jax.doctoring import thresholds
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import divergences, inputs
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution, floored, logsumexp
from opd_jax.sampling import sampler
from opd_jax.step import heads, microbatches, precision, probes, program, reading, score
from opd_jax.text.masks import TokenTables
from opd_jax.types import Alignment, Probed, PromptPair, Prompts, Rollout

Scores = dict[str, jax.Array]

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)


class Numerics(NamedTuple):
    """The few settings that a program depends on, so that similar runs share it."""

    dtype: jnp.dtype
    attention: Any
    sampling: schema.Sampling = schema.Sampling()
    objective: schema.Objective = schema.Objective()
    microbatch_tokens: int = 0
    top_entropy: float = 1.0
    int8_cache: bool = False

    @property
    def settings(self) -> schema.Settings:
        # With `reverse_kl`, a scorer leaves the teacher's hidden states.
        temperatures = self.objective.student_temperature, self.objective.teacher_temperature
        objective = schema.Objective(
            "reverse_kl", student_temperature=temperatures[0], teacher_temperature=temperatures[1]
        )
        return schema.Settings(
            objective=objective,
            mesh=schema.Mesh(attention=self.attention),
            train=schema.Train(microbatch_tokens=self.microbatch_tokens),
            mask=schema.Mask(top_entropy=self.top_entropy),
        )


@functools.lru_cache(maxsize=16)
def jitted(function: Callable[..., Any], numerics: Numerics, mesh: Mesh) -> Any:
    def run(*arguments: Any) -> Any:
        with precision.numerics(numerics.settings, numerics.dtype):
            return function(numerics, *arguments)

    return program.jit_replicated(run, mesh)


def support_sizes(k: int, vocabulary: int) -> list[int]:
    """The values of K at which the support's mass is measured."""
    return sorted({min(size, vocabulary) for size in (*_SIZES, k)})


def write(
    numerics: Numerics,
    model: Decoder,
    tables: TokenTables,
    prompts: Prompts,
    numbers_P: jax.Array,
    seed: jax.Array,
    stream: jax.Array,
) -> Rollout:
    key = jax.random.fold_in(program.step_key(seed, 0), stream)
    return sampler.sample(
        model,
        prompts,
        key,
        tables,
        numerics.sampling,
        numerics.dtype,
        numerics.objective.student_temperature,
        numbers_P=numbers_P,
        int8_cache=numerics.int8_cache,
    ).rollout


def read(
    numerics: Numerics, student: Decoder, tables: TokenTables, prompts: Prompts, rollout: Rollout
) -> Scores:
    """For a run that no teacher scores."""
    own = reading.read(student, prompts, rollout, tables, numerics.settings, numerics.dtype)
    return {"student_logprobs": own.logprobs_PGT, "student_entropy": own.entropy_PGT}


def compare(
    numerics: Numerics,
    student: Decoder,
    teacher: Decoder,
    tables: TokenTables,
    prompts: PromptPair,
    rollout: Rollout,
    alignment: Alignment | None,
) -> tuple[Scores, Alignment | None]:
    """[P, G, T, ...] each, at the loss's temperatures and with its merged stop tokens.

    As in the training signals, a span of different tokenizers has its `gap` at its first position.
    """
    settings, dtype, size = numerics.settings, numerics.dtype, len(tables.is_token_V)
    alignment = alignment or program.align_on_device(tables, rollout)
    prefix = student.read_prompts(prompts.student, dtype)
    scorer = score.Scorer(teacher, prompts.teacher, tables, settings, dtype)
    own = heads.of_student(student, tables, dtype)
    is_shared_V = heads.shared_only(own, tables).is_token_V
    teachers_own = heads.of_teacher(teacher, tables, dtype)

    def stopping(model: Distribution) -> jax.Array:
        stops_MV = jnp.where(tables.is_stop_V, model.logits_MV[:, :size], -jnp.inf)
        return floored(logsumexp(stops_MV) - model.normaliser_M)

    def of_chunk(student_MD: jax.Array, teacher_MD: jax.Array, ids_M: jax.Array) -> Scores:
        p = whole = Distribution.of(head.logits(own, student_MD, settings.student_temperature))
        q = Distribution.of(head.logits(scorer.head, teacher_MD, settings.teacher_temperature))
        teachers_MW = q.logits_MV
        if tables.translation:
            p = Distribution.of(jnp.where(is_shared_V, whole.logits_MV, -jnp.inf))
            teachers_MW = head.logits(teachers_own, teacher_MD)
        both, events_M = inputs.of_vocabulary(p, q, size), head.event_ids(own, ids_M)
        return _on_supports(p, q, numerics.objective, size) | {
            "student_logprobs": whole.at_token(events_M),
            "teacher_logprobs": q.at_token(events_M),
            "student_entropy": whole.entropy(),
            "kl": divergences.never_negative(divergences.kl(both["log_p_all"], both["log_q_all"])),
            "stop_gap": stopping(p) - stopping(q),
            # In the teacher's ids.
            "favourite": teachers_MW.argmax(-1),
        }

    def of_rows(prompt_B: jax.Array, ids_BT: jax.Array, aligned: Alignment | None) -> Scores:
        student_BTD = student.read_responses(prefix, prompt_B, ids_BT, dtype)
        targets, limit = scorer(prompt_B, ids_BT, aligned), head.chunk_length(student_BTD)
        scores = chunks.map_positions(of_chunk, student_BTD, targets.hidden_TD, ids_BT, limit=limit)
        log_p_BT = scores["student_logprobs"]
        if aligned:
            scores["teacher_logprobs"] = targets.span_logprobs_T
            if aligned.span_T is not None:
                log_p_BT = chunks.sum_into(log_p_BT, aligned.span_T, ids_BT.shape[1])
        return scores | {"gap": floored(log_p_BT) - floored(scores["teacher_logprobs"])}

    tokens = numerics.microbatch_tokens
    return microbatches.map_responses(of_rows, rollout.ids_PGT, tokens, alignment), alignment


def loss_mask(
    numerics: Numerics, tables: TokenTables, rollout: Rollout, alignment: Alignment | None
) -> jax.Array:
    return program.loss_mask(tables, rollout, alignment, numerics.settings.mask)


def _on_supports(
    student: Distribution, teacher: Distribution, objective: schema.Objective, vocabulary: int
) -> Scores:
    """The training signals at the run's K, and [M, J]: each model's mass on supports of J sizes."""
    sizes = support_sizes(objective.k, vocabulary)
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

    top_MK, ours = theirs_MK[:, : objective.k], masses(student)
    usual = sizes.index(min(thresholds.AGREEMENT_K, vocabulary))
    log_p_MK, log_q_MK = (
        floored(jax.nn.log_softmax(floored(model.at(top_MK)))) for model in (student, teacher)
    )
    return probes.compare(student, Probed(top_MK, teacher.at(top_MK), teacher.entropy())) | {
        "kl_on_support": divergences.kl(log_p_MK, log_q_MK),
        "student_mass_by_k": ours[objective.support],
        "teacher_mass_by_k": masses(teacher)[objective.support],
        "mass_on_teachers_top": ours["teacher"][:, usual],
        "mass_on_own_top": ours["student"][:, usual],
    }
