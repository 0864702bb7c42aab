"""This tells from a run's log whether it broke down. If so, none of its scores is progress."""

from typing import NamedTuple

from opd_jax.reporting import wording
from opd_jax.reporting.runs import Track

# An odd batch can overflow. So many steps in a row are no accident.
_LASTING_STEPS = 3


class Breakdown(NamedTuple):
    headline: str
    reasons: list[str]


def find(track: Track) -> Breakdown | None:
    lasting = {
        name: steps
        for name, steps in track.not_finite.items()
        if track.ends_not_finite(name)
        and (not name.startswith("train/") or steps[-_LASTING_STEPS:] == _last_steps(track))
    }
    reasons = [describe(name, steps) for name, steps in lasting.items()]
    if _skipped_every_update(track):
        cause = (
            "Look for NaN in both models, and in the objective if it is your own."
            if track.not_finite
            else "No position had a loss. Check mask.strings, mask.tokens and mask.stop."
        )
        headline = "The run skipped every update, so the student learnt nothing."
        return Breakdown(headline, [*reasons, cause])
    if track.run.has_failed and not lasting:
        cause = "Its student diverged, could not learn, or disagreed with its own sampler."
        return Breakdown(f"The run failed at step {track.run.step:,}.", [cause])
    if not lasting:
        return None
    if not lasting.keys() & track.metrics.keys():
        return Breakdown("A model's outputs were never finite.", reasons)
    advice = "Do not use its last weights. Train again with a lower optimizer.learning_rate."
    return Breakdown("The run diverged.", [*reasons, advice])


def describe(name: str, steps: list[int]) -> str:
    more = f" and at {wording.counted(len(steps) - 1, 'later step')}" if steps[1:] else ""
    return f"{name} was not finite at step {steps[0]:,}{more}."


def _last_steps(track: Track) -> list[int] | None:
    return track.steps[-_LASTING_STEPS:] if len(track.steps) >= _LASTING_STEPS else None


def _skipped_every_update(track: Track) -> bool:
    """The count that it reads is the whole run's, of all its tasks."""

    def skipped(step: int) -> float:
        return track.run.rows.get(step, {}).get("train/skipped_updates") or 0

    updates = track.setting("train.updates_per_rollout", 1)
    return bool(track.steps) and all(skipped(s) - skipped(s - 1) >= updates for s in track.steps)
