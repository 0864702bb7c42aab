"""These checks look at the responses: their sampler, loops, lengths, masks and actions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opd_jax.diagnostics import sampler_gap
from opd_jax.doctoring import thresholds
from opd_jax.doctoring.case import Case, Gathered, Specimen, joined
from opd_jax.doctoring.findings import Finding
from opd_jax.doctoring.measuring import Measured, loop_of
from opd_jax.reporting import wording
from opd_jax.sampling import generator
from opd_jax.sources import method
from opd_jax.sources.on_policy import OnPolicy

_WHOSE = {kind.writer: kind.description for kind in method.OTHER_WRITERS}
_WHOSE["student"] = OnPolicy.description
_PAPERS_SAMPLING = {"temperature": 1.0, "top_p": 0.9}


def check(case: Case, gathered: Gathered, measured: Measured) -> Iterator[Finding]:
    if broken := measured.get("not_finite"):
        whose = "'s and the ".join(broken)
        message = f"{generator.not_finite(whose)} Nothing else was measured."
        yield Finding("not_finite", "error", message, {}, {"models": broken})
        return
    if (gap := measured.get("sampler_gap")) and (
        fault := sampler_gap.fault(
            gap["mean"], gap["tokens"], case.settings, case.task.backend.dtype
        )
    ):
        yield Finding("sampler_gap", "error", fault, sampler_gap.fix(case.settings), gap)
    writers = case.settings.responses.writers
    # The student takes on the teacher's loops, whoever writes.
    for writer in dict.fromkeys([*writers, *({"teacher"} & gathered.by_writer.keys())]):
        yield from _loops(case, writer, gathered.by_writer[writer], measured["writers"][writer])
    for writer in writers:
        yield from _truncation(case, writer, gathered.by_writer[writer], measured["writers"])
    scored = gathered.by_writer[case.scored_writer]
    yield from _masks(case, scored)
    yield from _actions(scored)
    if "student_loss" in measured and not case.is_on_policy:
        loss = measured["student_loss"]
        message = f"The student's loss on {_WHOSE[case.scored_writer]} is {loss:.2f} nats a token."
        yield Finding("student_loss", "info", message, {}, {"loss": loss})


def _loops(
    case: Case, writer: str, responses: Sequence[Specimen], own: Measured
) -> Iterator[Finding]:
    if not own["looping"]:
        return
    looping = [(response, loop) for response in responses if (loop := loop_of(response))]
    evidence = {"writer": writer, "looping": len(looping), "of": len(responses)}
    evidence["repetition"] = own["repetition"]
    evidence["examples"] = [wording.shortened(response.text, 300) for response, _ in looping[:2]]
    message = (
        f"{len(looping)} of {len(responses)} of {_WHOSE[writer]} go round in a loop, and "
        f"{own['repetition']:.0%} of all their tokens repeat an earlier 3-gram."
    )
    if "teacher_logprobs" in responses[0].scores:
        inside = [
            r.scores["teacher_logprobs"][at][r.scores["is_compared"][at]] for r, at in looping
        ]
        if len(logprobs_M := np.concatenate(inside)):
            evidence["teacher_prob_in_loops"] = probability = float(np.exp(logprobs_M).mean())
            message += f" Inside the loops the teacher gives a token {probability:.0%} on average"
            goes_along = probability > thresholds.MOST
            message += ", so the loss will not break them." if goes_along else "."
    if not thresholds.recurs(len(looping), len(responses)):
        yield Finding("loops", "info", message, {}, evidence)
        return
    rollout = case.settings.rollout
    fix: dict[str, Any] = {
        f"rollout.{key}": value
        for key, value in _PAPERS_SAMPLING.items()
        if getattr(rollout, key) < value
    }
    fix |= {"rollout.top_k": 0} if rollout.top_k else {}
    if writer == "data":
        fix, advice = {}, "Drop those rows."
    elif fix:
        advice = "Narrow sampling keeps a model in a loop, so widen it."
    elif writer == "student":
        advice = "First fine-tune it on responses that do not loop, as configs/cold_start.py does."
    else:
        advice = "The student will learn that. Choose another teacher, or another prompt for it."
    yield Finding("loops", "warning", f"{message} {advice}", fix, evidence)


def _truncation(
    case: Case, writer: str, responses: Sequence[Specimen], by_writer: Measured
) -> Iterator[Finding]:
    cut, teachers = [r for r in responses if r.truncated], by_writer.get("teacher")
    evidence = {"writer": writer, "truncated": len(cut), "of": len(responses), "cap": case.cap}
    message = f"{len(cut)} of {len(responses)} of {_WHOSE[writer]} reach the cap of {case.cap:,}."
    is_common, will_stay = len(cut) > thresholds.MOST * len(responses), True
    if writer == "student" and teachers:
        evidence["teacher_truncated"] = teachers["truncated"]
        message += f" Of the teacher's own, {teachers['truncated']:.0%} do."
        # The student's lengths move to the teacher's.
        will_stay = teachers["truncated"] > thresholds.MOST
    elif writer == "data":
        is_common = thresholds.recurs(len(cut), len(responses))
    will_grow = bool(writer == "student" and teachers and will_stay)
    if not cut and not will_grow:
        return
    if case.has_lower_cap:
        message += " That is doctor.max_new_tokens, which says little about the run's own cap."
    elif not is_common:
        message += " Expect the student's to grow." * will_grow
    elif not will_stay and case.settings.mask.stop != "mask":
        message += " The student should learn to finish in time."
    elif sum(loop_of(response) is not None for response in cut) > thresholds.MOST * len(cut):
        message += " Most of those loop, so a higher cap would not help."
    else:
        wanted = 0
        if writer == "data":
            texts, stops = [response.example.response for response in cut], case.task.pair.stop_ids
            wanted = max(map(len, case.student.chat.encode_turns(texts, stops)))
        message += " A cut response has no ending, so the student seldom learns to conclude."
        yield Finding("truncation", "warning", message, case.longer_cap(wanted), evidence)
        return
    yield Finding("truncation", "info", message, {}, evidence)


def _masks(case: Case, responses: Sequence[Specimen]) -> Iterator[Finding]:
    tokens = sum(len(response.ids) for response in responses)
    kept = int(sum(response.scores["loss_mask"].sum() for response in responses))
    evidence = {"tokens": tokens, "with_loss": kept}
    if kept < thresholds.MOST * case.settings.mask.top_entropy * tokens:
        message = (
            f"Only {kept:,} of {tokens:,} tokens get a loss. The others are masked, or the teacher "
            "cannot read them. Check mask.strings, mask.tokens and mask.stop."
        )
        yield Finding("masked", "warning" if kept else "error", message, {}, evidence)
    if case.task.pair.aligner and case.objective.needs_teacher and kept:
        share = len(joined(responses, "loss_mask")) / kept
        message = f"Both tokenizers start a token at {share:.0%} of the positions with a loss."
        is_low = share < thresholds.MOST and case.objective.compares_tokens
        if is_low:
            message += (
                " The others learn only from the likelihood of their text, which is noisier. "
                "Prefer a teacher with the student's tokenizer."
            )
        yield Finding(
            "alignment", "warning" if is_low else "info", message, {}, {"compared": share}
        )


def _actions(turns: Sequence[Specimen]) -> Iterator[Finding]:
    if not (invalid := [turn for turn in turns if turn.is_valid is False]):
        return
    message = f"The environment refused the action in {len(invalid)} of {len(turns)} turns."
    is_common = len(invalid) > thresholds.MOST * len(turns)
    if is_common:
        message += (
            " Episodes then stay at their start, and so does what the student learns. Check the "
            "prompt's format, or first fine-tune the student on valid turns."
        )
    evidence = {"invalid": len(invalid), "of": len(turns)}
    examples = {"examples": [wording.shortened(turn.text, 300) for turn in invalid[:2]]}
    yield Finding(
        "invalid_actions", "warning" if is_common else "info", message, {}, evidence | examples
    )
