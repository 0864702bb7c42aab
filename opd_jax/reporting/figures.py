"""Draws Figures 2 to 4 of "Revisiting On-Policy Distillation" (arXiv 2603.25562) for a run."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import ticker

from opd_jax.reporting import drawing, wording
from opd_jax.reporting.curves import Chart
from opd_jax.reporting.rollouts import Loop, Sample, SavedResponse
from opd_jax.reporting.runs import Track

BIN_STARTS = (0, 16, 64, 256, 1024, 4096)
_QUANTILES = (5, 50, 95)
_SCATTERED = 2500
_LISTED_TOKENS = 6
_AVERAGED_STEPS = 10
# Tokens that are shown before a loop, and of it.
_LEAD, _LOOPED = 60, 140

# By a bin's first position, the three quantiles.
Bins = dict[int, list[float]]


class TokenReward(NamedTuple):
    text: str
    uses: int
    reward: float


@dataclasses.dataclass(frozen=True)
class Agreement:
    charts: list[Chart]
    rewarded: list[TokenReward]
    penalised: list[TokenReward]


def agreement(sample: Sample) -> Agreement | None:
    """Draws Figure 2, at the first and the last step that were read."""
    by_step = _scored(sample)
    if not by_step:
        return None
    totals, uses = collections.defaultdict[str, float](float), collections.Counter[str]()
    for response in (response for responses in by_step.values() for response in responses):
        for position in np.flatnonzero(response.compared_T):
            totals[response.tokens[position]] -= response.gap_T[position]
            uses[response.tokens[position]] += 1
    ranked = [TokenReward(text, uses[text], totals[text]) for text in totals]
    ranked.sort(key=lambda token: token.reward)
    return Agreement(
        [_scatter(step, by_step[step]) for step in sorted({min(by_step), max(by_step)})],
        [token for token in ranked[::-1][:_LISTED_TOKENS] if token.reward > 0],
        [token for token in ranked[:_LISTED_TOKENS] if token.reward < 0],
    )


def _scored(sample: Sample) -> dict[int, list[SavedResponse]]:
    return {
        step: scored
        for step, responses in sample.by_step.items()
        if (scored := [response for response in responses if response.compared_T.any()])
    }


def _scatter(step: int, responses: Sequence[SavedResponse]) -> Chart:
    student = np.concatenate([r.student_T[r.compared_T] for r in responses])
    teacher = np.concatenate([r.teacher_T[r.compared_T] for r in responses])
    is_negative = student > teacher
    drawn = np.random.default_rng(0).permutation(len(student))[:_SCATTERED]
    axes = drawing.axes(3.1, "student's probability", "teacher's probability")
    axes.plot([0, 1], [0, 1], color=drawing.GREY, linewidth=0.8)
    axes.scatter(
        np.exp(student[drawn]),
        np.exp(teacher[drawn]),
        c=np.where(is_negative[drawn], drawing.VERMILION, drawing.BLUE),
        s=7 if len(drawn) > 500 else 14,
        alpha=0.4 if len(drawn) > 500 else 0.6,
        linewidths=0,
        rasterized=True,
    )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(ticker.MultipleLocator(0.2))
    axes.yaxis.set_major_locator(ticker.MultipleLocator(0.2))
    axes.xaxis.set_major_formatter("{x:.1g}")
    reading = f"{is_negative.mean():.0%} of {len(student):,} tokens lie below the diagonal."
    if len(drawn) < len(student):
        reading += f" {len(drawn):,} are drawn."
    if any(response.about.get("writer", "student") != "student" for response in responses):
        reading += " The student did not write them all."
    return Chart(f"Step {step:,}", reading, drawing.image(axes))


def excerpt(loop: Loop) -> range:
    return range(max(loop.start - _LEAD, 0), min(loop.stop, loop.start + _LOOPED))


def loop_chart(loop: Loop) -> Chart:
    """Draws Figure 3."""
    response, positions = loop.response, np.array(excerpt(loop))
    axes = drawing.axes(2.4, "position in the response", "probability", top=0.3)
    axes.axvspan(loop.start - 0.5, positions[-1] + 0.5, color="#fbf0d5", label="loop", zorder=0)
    for name, logprobs_T, colour in (
        ("student", response.student_T, drawing.PALE),
        ("teacher", response.teacher_T, drawing.BLUE),
    ):
        axes.plot(positions, np.exp(logprobs_T[positions]), "o", ms=2, color=colour, label=name)
    axes.set_ylim(-0.03, 1.03)
    drawing.legend(axes)
    teacher_T = np.exp(response.teacher_T)
    inside, before = teacher_T[loop.start : loop.stop], teacher_T[: loop.start]
    reading = "No teacher scored it."
    if np.isfinite(inside).any() and np.isfinite(before).any():
        reading = (
            f"The teacher's mean probability is {np.nanmean(inside):.2f} inside it, "
            f"and {np.nanmean(before):.2f} before it."
        )
    title = f"A loop of {loop.stop - loop.start:,} tokens at step {response.step:,}"
    return Chart(title, reading, drawing.image(axes))


def gaps(track: Track, sample: Sample) -> dict[str, Bins]:
    """Returns the gaps early and late in the run.

    They come from the metrics, which cover every token, or else from the sample.
    """
    names = {
        start: [f"signal/gap_from_{start}_p{quantile:02}" for quantile in _QUANTILES]
        for start in BIN_STARTS
    }
    steps = sorted({step for own in names.values() for step in track.metrics.get(own[1], ())})
    if not steps:
        by_step = _scored(sample)
        ends = sorted({min(by_step), max(by_step)}) if by_step else []
        return {f"step {step:,}": _sampled_bins(by_step[step]) for step in ends}
    count, periods = min(max(len(steps) // 4, 1), _AVERAGED_STEPS), {}
    for period in (steps[:count], steps[-count:]):
        bins = {}
        for start, own in names.items():
            series = [track.metrics.get(name, {}) for name in own]
            if rows := [[s[at] for s in series] for at in period if all(at in s for s in series)]:
                bins[start] = np.mean(rows, 0).tolist()
        label = f"steps {period[0]:,} to {period[-1]:,}" if count > 1 else f"step {period[0]:,}"
        periods[label] = bins
    return {label: bins for label, bins in periods.items() if bins}


def _sampled_bins(responses: Sequence[SavedResponse]) -> Bins:
    positions = np.concatenate([np.flatnonzero(r.compared_T) for r in responses])
    values = np.concatenate([r.gap_T[r.compared_T] for r in responses])
    places = np.searchsorted(BIN_STARTS, positions, side="right") - 1
    return {
        BIN_STARTS[place]: np.percentile(values[places == place], _QUANTILES).tolist()
        for place in np.unique(places)
    }


def gap_charts(tracks: Sequence[Track], samples: Sequence[Sample]) -> list[Chart | None]:
    """Draws Figure 4 for each track, all on the same axes."""
    found = [gaps(track, sample) for track, sample in zip(tracks, samples, strict=True)]
    every = [bins for periods in found for bins in periods.values()]
    starts = sorted({start for bins in every for start in bins})
    values = [0.0, *(value for bins in every for row in bins.values() for value in row)]
    margin = 0.06 * (max(values) - min(values)) or 1
    limits = min(values) - margin, max(values) + margin
    return [
        _gap_chart(track, periods, starts, limits) if periods else None
        for track, periods in zip(tracks, found, strict=True)
    ]


def _gap_chart(
    track: Track, periods: dict[str, Bins], starts: list[int], limits: tuple[float, float]
) -> Chart:
    axes = drawing.axes(2.4, "position in the response", "log p - log q", top=0.3)
    axes.axhline(0, color=drawing.GREY, linewidth=0.8)
    colours = [drawing.PALE, drawing.line(track.number)["color"]][-len(periods) :]
    for order, (label, bins) in enumerate(periods.items()):
        places = np.searchsorted(starts, list(bins)) + 0.3 * (order - (len(periods) - 1) / 2)
        low, median, high = np.array(list(bins.values())).T
        axes.bar(places, high - low, 0.26, low, color=colours[order], label=label)
        axes.hlines(median, places - 0.13, places + 0.13, color=drawing.INK, linewidth=1.5)
    axes.set(ylim=limits, xlim=(-0.6, len(starts) - 0.4))
    axes.set_xticks(
        range(len(starts)), [f"{s // 1024}K+" if s >= 1024 else f"{s}+" for s in starts]
    )
    drawing.legend(axes)
    latest = list(periods.values())[-1]
    widths = [
        f"{wording.number(latest[start][2] - latest[start][0])} nats from position {start:,}"
        for start in sorted({min(latest), max(latest)})
    ]
    return Chart(track.name, f"The latest bars span {', and '.join(widths)}.", drawing.image(axes))
