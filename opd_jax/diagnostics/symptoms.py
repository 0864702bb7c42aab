"""The alarms' rules. Each reads one task's steps so far, and gives its evidence or None."""

import math
import statistics
from collections.abc import Sequence

from opd_jax.config import schema
from opd_jax.diagnostics import limits
from opd_jax.diagnostics.history import Row, Series, ratio
from opd_jax.objectives import recipe
from opd_jax.step import writing


def entropy_collapse(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    own, teacher = Series.of(rows, "rollout/entropy"), Series.of(rows, "signal/teacher_entropy")
    if not own.stays_below(limits.ENTROPY_OF_START * own.start):
        return None
    fall = f"The student's entropy fell from {own.start:.3g} to {own.now:.3g} nats a token"
    if not _has_fixed_teacher(settings):
        is_solved = _success(rows).now >= limits.SOLVED
        return f"{fall}." if own.stays_below(limits.LEAST_ENTROPY) and not is_solved else None
    shares = ratio(rows, "rollout/entropy", "signal/teacher_entropy")
    if teacher.now > limits.LEAST_TEACHER_ENTROPY and shares.stays_below(limits.ENTROPY_OF_TEACHER):
        return f"{fall}, where the teacher's is {teacher.now:.3g}."
    return None


def length_explosion(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    length, cut = Series.of(rows, "rollout/length"), Series.of(rows, "rollout/truncated")
    if not (
        length.stays_above(limits.LENGTH_GROWTH * length.lowest)
        and cut.lowest <= limits.TRUNCATED_BEFORE
        and cut.stays_above(limits.TRUNCATED_NOW)
        and (in_vain := _lack_of_gain(rows, settings))
    ):
        return None
    return (
        f"Responses grew from {length.lowest:.0f} to {length.now:.0f} tokens, and {cut.now:.0%} "
        f"are cut at the cap. {in_vain}"
    )


def _lack_of_gain(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    if loops(rows, settings):
        return "What they gained is repetition."
    success, gap = _success(rows), Series.of(rows, "signal/log_ratio")
    if writing.has_rewards(settings) or not _has_fixed_teacher(settings):
        is_flat = success.stays_below(success.start + limits.REWARD_GAIN)
        change = f"{success.start:.0%} were right at first, and {success.now:.0%} are now."
        return change if is_flat else None
    expected = min(limits.GAP_OF_START * gap.start, limits.GAP_OF_LOWEST * gap.lowest)
    if gap.stays_above(max(expected, limits.LEAST_GAP)):
        return (
            f"The student is no nearer the teacher for it: the log-ratio is {gap.now:.3g} nats a "
            f"token, and has been {gap.lowest:.3g}."
        )
    return None


def loops(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    repeated, length = Series.of(rows, "signal/repetition"), Series.of(rows, "rollout/length")
    if not (repeated.is_known and length.is_known):
        return None
    risen = max(limits.most_repetition(length.now), repeated.lowest + limits.REPETITION_RISE)
    if not repeated.stays_above(min(risen, limits.ALL_REPEATED)):
        return None
    text = (
        f"{repeated.now:.0%} of tokens repeat an earlier 3-gram, against {repeated.start:.0%} at "
        f"first, in responses of {length.now:.0f} tokens."
    )
    if (approval := Series.of(rows, "signal/teacher_prob_in_loops")).is_known:
        text += f" The teacher gives those tokens a probability of {approval.now:.2f}."
    return text


def mass_leaving_support(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    names = "signal/student_mass_on_support", "signal/teacher_mass_on_support"
    shares = ratio(rows, *names)
    level = min(shares.highest - limits.MASS_FALL, limits.MASS_RATIO)
    if not (_only_distils(settings) and shares.stays_below(level)):
        return None
    own, teacher = (Series.of(rows, name) for name in names)
    return (
        f"The student's probability on the teacher's top {settings.objective.k} tokens fell from "
        f"{own.highest:.0%} to {own.now:.0%}, where the teacher's own is {teacher.now:.0%}."
    )


def falling_overlap(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    overlap = Series.of(rows, "signal/overlap")
    level = min(limits.OVERLAP_OF_HIGHEST * overlap.highest, overlap.highest - limits.OVERLAP_FALL)
    if not (_only_distils(settings) and overlap.stays_below(level)):
        return None
    return (
        f"The share of their top {settings.objective.k} tokens that the two models have in common "
        f"fell from {overlap.highest:.0%} to {overlap.now:.0%}."
    )


def vanishing_hedging(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    """A terse teacher removes hedging on purpose. One that knows the answer does so unasked."""
    hedging = Series.of(rows, "signal/hedging")
    tokens = Series.of(rows, "rollout/length").now * settings.rollout.rows
    if not (
        hedging.highest >= limits.LEAST_HEDGING
        and hedging.highest * tokens / 1000 >= limits.LEAST_HEDGES_A_STEP
        and hedging.stays_below(limits.HEDGING_OF_HIGHEST * hedging.highest)
    ):
        return None
    fall = (
        f'Hedging words, such as "wait" and "check", fell from {hedging.highest:.1f} to '
        f"{hedging.now:.1f} per 1,000 tokens"
    )
    if (change := _clear_change(_success(rows), settings.rollout.prompts)) < 0:
        return f"{fall}, and accuracy by {-100 * change:.0f} points."
    has_own_orders = settings.teacher.system_prompt not in ("", settings.student.system_prompt)
    is_unasked = settings.data.privileged_key and not has_own_orders
    return f"{fall}." if is_unasked and not change else None


def _clear_change(success: Series, prompts: int) -> float:
    """The last steps' mean minus the first steps', or 0 if that may be chance."""
    size = limits.RECENT_STEPS
    if len(success.values) < 2 * size:
        return 0.0
    change = statistics.fmean(success.values[-size:]) - statistics.fmean(success.values[:size])
    # At its largest: half of the prompts are always solved, and the others never.
    error = math.sqrt(2 * 0.25 / (size * prompts))
    is_clear = abs(change) >= max(limits.ACCURACY_CHANGE, limits.ACCURACY_ERRORS * error)
    return change if is_clear else 0.0


def gradient_spikes(rows: Sequence[Row], settings: schema.Settings) -> str | None:
    norms = [norm for norm in map(_norm, rows) if norm > limits.LEAST_NORM]
    earlier, recent = norms[: -limits.RECENT_STEPS], norms[-limits.RECENT_STEPS :]
    if len(earlier) < limits.RECENT_STEPS:
        return None
    usual = statistics.median(earlier[-limits.USUAL_STEPS :])
    # Once most batches are learnt, a new kind of problem has the norm that all had at first.
    level = max(limits.SPIKE_FACTOR * usual, Series(norms).start)
    spikes = [norm for norm in recent if norm > level]
    if len(spikes) < limits.SPIKES:
        return None
    return (
        f"The gradient's norm, usually {usual:.3g}, was over {level:.3g} on {len(spikes)} of the "
        f"last {len(recent)} steps, and reached {max(spikes):.3g}."
    )


def _norm(row: Row) -> float:
    """0 for a step with no reward to learn from, or no tokens."""
    if (norm := row.get("train/grad_norm", 0.0)) is None:  # The log's word for "not finite".
        return math.inf if row.get("train/tokens") else 0.0
    return 0.0 if row.get("rollout/tied_groups") == 1 else norm


def _success(rows: Sequence[Row]) -> Series:
    names = ("rollout/reward", "rollout/accuracy", "episodes/success")
    return max((Series.of(rows, name) for name in names), key=lambda series: len(series.values))


def _has_fixed_teacher(settings: schema.Settings) -> bool:
    """A teacher that follows the student collapses with it, and is no yardstick."""
    is_fixed = settings.teacher.weights in ("own", "initial")
    return is_fixed and recipe.from_settings(settings.objective).needs_teacher


def _only_distils(settings: schema.Settings) -> bool:
    """A reward is meant to take the student away from its teacher."""
    needs_teacher = recipe.from_settings(settings.objective).needs_teacher
    return needs_teacher and not writing.has_rewards(settings)
