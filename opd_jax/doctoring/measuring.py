"""The checks judge these numbers, and doctor.json keeps them. All are over tokens with a loss."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opd_jax.diagnostics import text_signs
from opd_jax.doctoring import scoring, thresholds
from opd_jax.doctoring.case import Case, Gathered, Specimen, joined, token_text
from opd_jax.evaluation import scores, statistics
from opd_jax.grading import notation, rewards
from opd_jax.step import signals

Measured = dict[str, Any]

_MEANS = (
    "kl",
    "kl_on_support",
    "overlap",
    "student_mass_on_overlap",
    "teacher_mass_on_overlap",
    "student_mass_on_support",
    "teacher_mass_on_support",
    "student_entropy",
    "teacher_entropy",
    "entropy_gap",
)
_ROLES = ("student", "teacher")
_REWARDED_TOKENS = 8
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}\b)*(?:\.\d+)?")


def measure(case: Case, gathered: Gathered) -> Measured:
    if broken := _broken_models(gathered):
        # Any other number would be NaN, or worse, would look ordinary.
        return {"not_finite": broken}
    scored = gathered.by_writer[case.scored_writer]
    trained = len(joined(scored, "loss_mask"))
    measured: Measured = {
        "max_new_tokens": case.cap,
        "writers": {writer: _of_writer(case, own) for writer, own in gathered.by_writer.items()},
        "scored_writer": case.scored_writer,
        "tokens": sum(len(response.ids) for response in scored),
        "trained_tokens": trained,
    }
    if own := gathered.by_writer.get("student"):
        gaps_M = np.concatenate([r.scores["student_logprobs"] - r.sampler_logprobs_T for r in own])
        measured["sampler_gap"] = {"mean": float(np.abs(gaps_M).mean()), "tokens": len(gaps_M)}
    if trained and case.objective.needs_teacher:
        measured["comparison"] = _comparison(case, scored)
    elif trained:
        measured["student_loss"] = -float(joined(scored, "student_logprobs").mean())
    if "accuracy" in measured["writers"].get("teacher", {}):
        student_P, teacher_P = (accuracies(gathered.by_writer[w]) for w in _ROLES)
        measured["teacher_lead"] = _difference(teacher_P, student_P)
        both = [gathered.by_writer[writer] for writer in ("teacher", "student")]
        if has_numbers([*both[0], *both[1]]):
            teacher_rewards_P, student_rewards_P = (np.mean(rewards_of(own), 1) for own in both)
            lead = statistics.mean_difference(teacher_rewards_P, student_rewards_P)
            measured["reward_lead"] = dataclasses.asdict(lead) | {"problems": len(teacher_P)}
        measured["after_prefixes"] = [
            {
                "share": share,
                "accuracy": float(accuracies(continued).mean()),
                "change": _difference(accuracies(continued), teacher_P),
            }
            for share, continued in gathered.continued.items()
        ]
    return measured


def _broken_models(gathered: Gathered) -> list[str]:
    """Returns the roles that gave NaN for some token, as they wrote it or as they scored it."""
    found = set()
    for writer, responses in (*gathered.by_writer.items(), *gathered.continued.items()):
        for response in responses:
            arrays = [
                ("student" if writer == "student" else "teacher", response.sampler_logprobs_T)
            ]
            arrays += [(role, response.scores.get(f"{role}_logprobs")) for role in _ROLES]
            found |= {role for role, x_T in arrays if x_T is not None and np.isnan(x_T).any()}
    return sorted(found)


def accuracies(responses: Sequence[Specimen]) -> np.ndarray:
    """Returns one value for each problem that is graded."""
    return _shares([(r.number, r.grade.correct) for r in responses if r.grade])


def rewards_of(responses: Sequence[Specimen]) -> np.ndarray:
    """Returns a row of rewards for each problem that is graded."""
    return np.array(_by_problem([(r.number, r.grade.reward) for r in responses if r.grade]))


def has_numbers(responses: Sequence[Specimen]) -> bool:
    """Says whether the rewards tell more than right and wrong."""
    return any(abs(r.grade.reward - r.grade.correct) > 0 for r in responses if r.grade)


def by_last_number(gathered: Gathered) -> Measured | None:
    """Returns rough accuracies for unmarked answers, or None unless most references are numbers."""

    def of(writer: str) -> np.ndarray:
        graded = []
        for response in gathered.by_writer[writer]:
            reference = notation.bare(response.example.problem.answer or "")
            if _NUMBER.fullmatch(reference):
                last = "".join(_NUMBER.findall(response.text)[-1:])
                is_right = not response.truncated and notation.plainly_equal(last, reference)
                graded.append((response.number, bool(is_right)))
        return _shares(graded)

    student_P, teacher_P = of("student"), of("teacher")
    if len(teacher_P) <= thresholds.MOST * len(accuracies(gathered.by_writer["teacher"])):
        return None
    means = {"student": float(student_P.mean()), "teacher": float(teacher_P.mean())}
    return means | {"lead": _difference(teacher_P, student_P)}


def _by_problem(values: Sequence[tuple[int, float]]) -> list[list[float]]:
    groups = itertools.groupby(values, lambda pair: pair[0])
    return [[value for _, value in own] for _, own in groups]


def _shares(graded: Sequence[tuple[int, bool]]) -> np.ndarray:
    return np.array([np.mean(own) for own in _by_problem(graded)])


def loop_of(response: Specimen) -> slice | None:
    """Its longest, as the report finds them."""
    loop = max(text_signs.loops(response.ids), key=len, default=None)
    return slice(loop.start, loop.stop) if loop else None


def _difference(first_P: np.ndarray, second_P: np.ndarray) -> Measured:
    estimate = statistics.rate_difference(first_P, second_P)
    return dataclasses.asdict(estimate) | {"problems": len(first_P)}


def _of_writer(case: Case, responses: Sequence[Specimen]) -> Measured:
    tokens = sum(len(response.ids) for response in responses)
    measured: Measured = {
        "responses": len(responses),
        "length": tokens / len(responses),
        "truncated": float(np.mean([response.truncated for response in responses])),
        "repetition": sum(scores.repeated_tokens(r.ids) for r in responses) / tokens,
        "looping": sum(loop_of(response) is not None for response in responses),
    }
    if grades := [response.grade for response in responses if response.grade]:
        measured["accuracy"] = float(accuracies(responses).mean())
        missing = [grade.status in ("no_answer", "unfinished") for grade in grades]
        measured["no_answer"] = float(np.mean(missing))
        measured["unfinished"] = float(np.mean([grade.status == "unfinished" for grade in grades]))
        if case.settings.eval.grader:
            measured |= rewards.Means(grades).named()
    return measured


def _comparison(case: Case, responses: Sequence[Specimen]) -> Measured:
    def mean(name: str) -> Any:
        return joined(responses, name).mean(0, dtype=np.float64).tolist()

    gaps_M, overlaps_M = joined(responses, "gap"), joined(responses, "overlap") > 0
    advantages_M = joined(responses, "overlap_advantage")
    sizes = scoring.support_sizes(case.settings.objective.k, len(case.tokens))
    masses = zip(sizes, mean("student_mass_by_k"), mean("teacher_mass_by_k"), strict=True)
    return {name: mean(name) for name in _MEANS} | {
        "overlap_advantage": float(advantages_M.sum() / max(overlaps_M.sum(), 1)),
        "agreement": mean("mass_on_teachers_top") / mean("mass_on_own_top"),
        "negative_reward": float((gaps_M > 0).mean()),
        "log_ratio": mean("gap"),
        "forbidden": float((gaps_M > thresholds.FORBIDDEN_GAP).mean()),
        "mass_by_k": [{"k": k, "student": p, "teacher": q} for k, p, q in masses],
        "gap_by_position": _by_position(responses),
        "most_rewarded": _most_rewarded(case, responses),
    }


def _by_position(responses: Sequence[Specimen]) -> list[Measured]:
    rows = []
    for start, stop in itertools.pairwise([*signals.STRETCHES, None]):
        own = [r.scores["gap"][start:stop][r.scores["is_trained"][start:stop]] for r in responses]
        if len(gaps_M := np.concatenate(own)):
            row = {"from": start, "tokens": len(gaps_M), "responses": sum(len(g) > 0 for g in own)}
            percentiles = {
                f"p{share:02d}": float(np.percentile(gaps_M, share, method="lower"))
                for share in signals.PERCENTILES
            }
            rows.append(row | {"mean_absolute": float(np.abs(gaps_M).mean())} | percentiles)
    return rows


def _most_rewarded(case: Case, responses: Sequence[Specimen]) -> list[Measured]:
    ids_M = np.concatenate([np.array(r.ids)[r.scores["is_trained"]] for r in responses])
    rewards_V = np.bincount(ids_M, (-joined(responses, "gap")).clip(0))
    return [
        {
            "token": token_text(case.tokens, token),
            "uses": int((ids_M == token).sum()),
            "reward": float(rewards_V[token]),
            "share": float(rewards_V[token] / rewards_V.sum()),
        }
        for token in np.argsort(-rewards_V, kind="stable")[:_REWARDED_TOKENS].tolist()
        if rewards_V[token] > 0
    ]
