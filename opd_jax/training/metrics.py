"""A step's scalars, from what the compiled program returned."""

import logging
import math

import numpy as np

from opd_jax.step.program import StepOutputs

_log = logging.getLogger(__name__)


def step_scalars(outputs: StepOutputs, seconds: float) -> dict[str, float]:
    rollout, updates = outputs.rollout, outputs.updates
    tokens = rollout.lengths_PG.sum()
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
        "signal/sampler_logprob_gap": updates.sampler_gap[0],
        "perf/step_seconds": seconds,
        "perf/tokens_per_second": tokens / seconds,
    }
    return {name: float(value) for name, value in scalars.items()}


def warn_of_skipped_updates(step: int, outputs: StepOutputs) -> None:
    for tokens, applied in zip(outputs.updates.tokens, outputs.updates.applied, strict=True):
        if not tokens:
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
