"""Tracks that differ only in seed are shown as one, which holds their means."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from opd_jax.evaluation import seeds
from opd_jax.reporting.runs import Series, Track, find_breakdown


def grouped(tracks: Sequence[Track]) -> list[Track]:
    """Returns a track for each group, and the others as they are. All are numbered anew.

    A run that broke down stays alone, and its group names it.
    """
    identities = [(t.run.experiment | {"task": t.task}, t.setting("seed")) for t in tracks]
    found = []
    for places in seeds.grouped(identities):
        own = [tracks[place] for place in places]
        sound = [track for track in own if not find_breakdown(track)]
        if len(sound) > 1:
            name = seeds.name_of([t.run.name for t in sound], [t.run.name for t in tracks])
            own = [track for track in own if track not in sound]
            found.append(mean(sound, name, lost=[track.name for track in own]))
        found += own
    return [_numbered(track, number) for number, track in enumerate(found)]


def mean(tracks: Sequence[Track], name: str, lost: Sequence[str] = ()) -> Track:
    """Averages every metric, as far as all the runs have come."""
    slowest = min(tracks, key=lambda track: track.run.step)
    metrics = {}
    for metric in dict.fromkeys(metric for track in tracks for metric in track.metrics):
        by_step = collections.defaultdict(list)
        for track in tracks:
            for step, value in track.metrics.get(metric, {}).items():
                by_step[step].append(value)
        # A signal can be undefined in one run's step. A score is of all the runs or of none.
        least = len(tracks) if metric.startswith("eval/") else 1
        series: Series = {
            step: statistics.fmean(values)
            for step, values in sorted(by_step.items())
            if step <= slowest.run.step and len(values) >= least
        }
        if series:
            metrics[metric] = series
    return dataclasses.replace(
        slowest, metrics=metrics, not_finite={}, seeds=tracks, group_name=name, lost=lost
    )


def _numbered(track: Track, number: int) -> Track:
    return dataclasses.replace(
        track, number=number, seeds=[_numbered(own, number) for own in track.seeds]
    )
