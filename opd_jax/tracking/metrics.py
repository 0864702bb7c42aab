"""A step's scalars, from what the compiled program returned."""

import collections
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opd_jax.diagnostics import sampler_gap, text_signs
from opd_jax.evaluation import games
from opd_jax.grading import Grade
from opd_jax.objectives import advantages
from opd_jax.sampling import fixed
from opd_jax.sampling.episodes import Played
from opd_jax.step.program import StepOutputs
from opd_jax.text.chat import ChatFormat
from opd_jax.types import Alignment, Rollout

_log = logging.getLogger(__name__)


def in_task(task: str, name: str) -> str:
    """`train/loss` of the task `math` is `train/math/loss`."""
    return name.replace("/", f"/{task}/", 1) if task else name


def of_task(task: str, scalars: Mapping[str, float]) -> dict[str, float]:
    return {in_task(task, name): value for name, value in scalars.items()}


def of_episodes(played: Played, seconds: float) -> dict[str, float]:
    outcomes = [games.outcome(episode) for episode in played.episodes]
    moves = played.moves
    scalars = {
        f"episodes/{name}": np.mean([outcome[name] for outcome in outcomes])
        for name in ("success", "score", "turns")
    }
    scalars |= {f"episodes/{name}": count for name, count in games.losses(outcomes).items()}
    turns = len(moves) or math.nan
    scalars["episodes/invalid_actions"] = sum(not move.answer.valid for move in moves) / turns
    scalars["episodes/shortened_prompts"] = sum(move.dropped_history > 0 for move in moves) / turns
    scalars["perf/environment_wait"] = played.waited_seconds / seconds
    return {name: float(value) for name, value in scalars.items()}


def of_rewards(rewards_PG: np.ndarray) -> dict[str, float]:
    known = rewards_PG[~np.isnan(rewards_PG)]
    return {
        "rollout/reward": float(known.mean()) if known.size else math.nan,
        "rollout/tied_groups": float(advantages.is_tied(rewards_PG).mean()),
    }


def step_scalars(outputs: StepOutputs, seconds: float) -> dict[str, float]:
    rollout, updates = outputs.rollout, outputs.updates
    if not (tokens := rollout.lengths_PG.sum()):  # Every episode was lost before its first turn.
        return {"train/loss": math.nan, "train/tokens": 0.0, "perf/step_seconds": seconds}
    # An update with no tokens has no loss: 0 would read as a perfect student.
    had_tokens = np.asarray(updates.tokens) > 0
    scalars = {
        "train/loss": updates.loss[had_tokens].mean() if had_tokens.any() else math.nan,
        "train/grad_norm": updates.grad_norm[had_tokens].mean() if had_tokens.any() else math.nan,
        "train/tokens": updates.tokens.sum(),
        "rollout/length": rollout.lengths_PG.mean(),
        "rollout/truncated": rollout.truncated_PG.mean(),
        "rollout/entropy": rollout.entropy_PGT.sum() / tokens,
        "rollout/masked": 1 - updates.tokens.sum() / tokens,
        # Only the first update has the weights that sampled.
        sampler_gap.METRIC: updates.sampler_gap[0],
        "perf/step_seconds": seconds,
        "perf/tokens_per_second": tokens / seconds,
    }
    for name, sums in (updates.metric_sums or {}).items():
        measured = updates.measured.sum()
        scalars[f"objective/{name}"] = sums.sum() / measured if measured else math.nan
    signals = {f"signal/{name}": x for name, x in (outputs.signals or {}).items()}
    if _has_broken_model(outputs):
        # Shares, ranks and percentiles would count a NaN as an ordinary value.
        scalars |= dict.fromkeys(signals, math.nan)
    else:
        # A stretch of positions that no response reached has no value, and is left out.
        scalars |= {name: x for name, x in signals.items() if not np.isnan(x)}
    if outputs.alignment:
        scalars |= _alignment_shares(outputs.alignment, outputs.is_shared_PGT, rollout.lengths_PG)
    return {name: float(value) for name, value in scalars.items()}


def _has_broken_model(outputs: StepOutputs) -> bool:
    """Says whether either model gave NaN for a token of the responses, masked or not."""
    rollout = outputs.rollout
    real_PGT = np.arange(rollout.ids_PGT.shape[-1]) < np.asarray(rollout.lengths_PG)[..., None]
    both = rollout.logprobs_PGT, outputs.teacher_logprobs_PGT
    # Each update has its own gap, so this sees a student that an earlier update broke.
    return bool(np.isnan(outputs.updates.sampler_gap).any()) or any(
        np.isnan(x_PGT).any(where=real_PGT) for x_PGT in both if x_PGT is not None
    )


def _alignment_shares(alignment: Alignment, is_shared_PGT: Any, lengths_PG: Any) -> dict[str, Any]:
    positions_T = np.arange(alignment.scored_T.shape[-1])
    real_PGT, scored_PGT = positions_T < lengths_PG[..., None], np.asarray(alignment.scored_T)
    inside_PGT = np.bool_(False) if alignment.span_T is None else alignment.span_T != positions_T
    return {
        "alignment/boundary": (scored_PGT & ~inside_PGT)[real_PGT].mean(),
        "alignment/unshared": (scored_PGT & ~inside_PGT & ~is_shared_PGT)[real_PGT].mean(),
        "alignment/span": (scored_PGT & inside_PGT)[real_PGT].mean(),
        "alignment/unscored": (~scored_PGT)[real_PGT].mean(),
    }


def of_text(chat: ChatFormat, rollout: Rollout) -> dict[str, float]:
    texts = (chat.decode(ids) for ids, _ in fixed.responses(rollout))
    tokens = int(rollout.lengths_PG.sum())
    return (
        {"signal/hedging": text_signs.hedges_per_thousand_tokens(texts, tokens)} if tokens else {}
    )


def of_grades(grades: Sequence[Grade]) -> dict[str, float]:
    if not grades:
        return {}
    statuses = collections.Counter(grade.status for grade in grades)
    return {
        "rollout/accuracy": sum(grade.correct for grade in grades) / len(grades),
        "rollout/no_answer": (statuses["no_answer"] + statuses["unfinished"]) / len(grades),
        "rollout/grading_failures": statuses["timeout"] + statuses["error"],
    }


def warn_of_skipped_updates(step: int, outputs: StepOutputs) -> None:
    updates, rows = outputs.updates, outputs.rollout.lengths_PG.size
    if (empty := len(updates.tokens) - rows) > 0:
        _log.warning("Step %d skipped %d update(s), for which it had no turns.", step, empty)
    for tokens, applied in zip(updates.tokens[:rows], updates.applied[:rows], strict=True):
        # No position ranks by an entropy that is NaN, which is no fault of the masks.
        if not tokens and not _has_broken_model(outputs):
            _log.warning(
                "Step %d skipped an update because every position was masked. "
                "Check mask.strings, mask.tokens and mask.stop.",
                step,
            )
        elif not applied:
            _log.warning(
                "Step %d skipped an update whose loss or gradient was not finite. If this recurs, "
                "lower optimizer.learning_rate or set precision.compute=float32.",
                step,
            )
