"""Puts the page together and writes it."""

import base64
import dataclasses
import datetime
import hashlib
import importlib.resources
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from opd_jax import keeping, storage
from opd_jax.errors import UserError, first_line
from opd_jax.reporting import (
    changes,
    curves,
    drawing,
    figures,
    loops,
    responses,
    rollouts,
    runs,
    verdict,
    wording,
)
from opd_jax.reporting.contents import Contents
from opd_jax.workdir import paths as locations

# The responses get what the charts leave of this, within these bounds.
_PAGE_BYTES = 8_500_000
_RESPONSE_BYTES = 500_000, 4_500_000

_Location = str | os.PathLike[str]
Workdirs = _Location | Iterable[_Location]


@dataclasses.dataclass(frozen=True)
class _Part:
    """What the page has on one track."""

    track: runs.Track
    scores: list[changes.Score]
    sample: rollouts.Sample
    verdict: verdict.Verdict
    agreement: figures.Agreement | None
    loop: dict[str, Any] | None
    gaps: curves.Chart | None
    shown: list[responses.Shown] = dataclasses.field(default_factory=list)


def report(*workdirs: Workdirs, output: _Location | None = None) -> Path:
    """Writes one self-contained HTML page on a run, or comparing several, and returns its path.

    The runs may still be working. `output` is by default `report.html` in the first workdir.
    """
    paths = locate(workdirs, "report")
    target = paths[0] / "report.html" if output is None else storage.locate(os.fspath(output))
    if target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The output {target} is not an HTML file. End its name in .html.")
    page = render(paths, lambda _: Contents())
    try:
        with storage.explaining_access(target):
            # Whoever names a file has asked for it to be replaced.
            (keeping.write if output is None else storage.write_whole)(target, page)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {first_line(error)}. Name another file with --output."
        ) from error
    return target


def locate(workdirs: Iterable[Workdirs], caller: str) -> list[Path]:
    paths = [
        locations.locate(os.fspath(workdir), "")
        for given in workdirs
        for workdir in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
    if not paths:
        raise UserError(f"{caller} needs a workdir: opd_jax.{caller}('runs/demo').")
    return paths


def render(paths: Sequence[Path], choose: Callable[[Sequence[runs.Track]], Contents]) -> str:
    try:
        with drawing.style():
            found = runs.read(paths)
            tracks = runs.tracks(found)
            return _render(found, tracks, choose(tracks))
    except OSError as error:
        raise UserError(
            f"Cannot read the workdir: {first_line(error)}. Check the path and its permissions."
        ) from error


def _render(found: Sequence[runs.Run], tracks: Sequence[runs.Track], contents: Contents) -> str:
    parts = _parts(tracks, contents)
    drawn = curves.draw(tracks, [score for part in parts for score in part.scores], contents)
    parts = _with_responses(parts, drawn)
    assets = importlib.resources.files(__package__) / "assets"
    template, style, script = (
        (assets / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.visible(value) if type(value) is str else value,
    )
    environment.filters["script_data"] = responses.as_script_data
    return environment.from_string(template).render(
        contents=contents,
        runs=found,
        parts=parts,
        curves=drawn,
        is_scored=any(r.compared_T.any() for part in parts for r in part.sample.responses),
        rankings=verdict.compare([part.scores for part in parts]),
        settings=sorted({key for run in found for key in run.config}),
        differing=_differing(found),
        omissions=[*_omissions(parts, drawn)],
        written=datetime.datetime.now(datetime.UTC),
        wording=wording,
        line=drawing.line,
        shortest_loop=loops.SHORTEST,
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _parts(tracks: Sequence[runs.Track], contents: Contents) -> list[_Part]:
    """Drawing takes most of the time, so what will not be shown is not drawn."""
    samples = [rollouts.sample(track) for track in tracks]
    gap_charts = figures.gap_charts(tracks, samples) if "gaps" in contents.parts else []
    parts = []
    for track, sample, gaps in itertools.zip_longest(tracks, samples, gap_charts):
        scores, loop = changes.main_scores(track), None
        if "loop" in contents.parts and (found := loops.longest(sample.responses)):
            positions = figures.excerpt(found)
            pieces = responses.pieces(found.response, positions)
            loop = {"chart": figures.loop_chart(found), "pieces": pieces, "start": positions.start}
        judged = verdict.judge(track, scores)
        agreement = figures.agreement(sample) if "agreement" in contents.parts else None
        parts.append(_Part(track, scores, sample, judged, agreement, loop, gaps))
    return parts


def _with_responses(parts: Sequence[_Part], drawn: curves.Curves) -> list[_Part]:
    chosen = [
        [pick for own in part.sample.by_step.values() for pick in responses.choose(own).items()]
        for part in parts
    ]
    groups = [drawn.evaluations, *drawn.groups.values(), *drawn.folded.values()]
    groups += [part.agreement.charts for part in parts if part.agreement]
    left = _PAGE_BYTES - sum(len(chart.image) for charts in groups for chart in charts)
    least, most = _RESPONSE_BYTES
    share = min(max(left, least), most) // max(sum(map(len, chosen)), 1)
    return [
        dataclasses.replace(part, shown=[responses.show(*pick, share) for pick in picks])
        for part, picks in zip(parts, chosen, strict=True)
    ]


def _differing(found: Sequence[runs.Run]) -> list[str]:
    """Among the runs that have a config: the `eval` command writes none."""
    configs = [run.config for run in found if run.config]
    keys = sorted({key for config in configs for key in config})
    return [
        key for key in keys if any(c.get(key, ...) != configs[0].get(key, ...) for c in configs)
    ]


def _omissions(parts: Sequence[_Part], drawn: curves.Curves) -> Iterator[str]:
    for part in parts:
        sample, name = part.sample, f"{part.track.name}: " if len(parts) > 1 else ""
        if sample.by_step:
            yield (
                f"{name}{wording.counted(len(sample.responses), 'response')} read, from "
                f"{len(sample.by_step)} of {wording.counted(sample.saved_steps, 'saved step')}"
                f"{', whose large files were read only in part' if sample.is_partial else ''}. "
                f"The figures use them all, and the page shows {len(part.shown)}."
            )
        if cut := sum(shown.left_out for shown in part.shown):
            yield f"{name}{cut:,} tokens are left out of the middles of long responses."
        if any(score.answers.was_short for score in part.scores):
            yield (
                f"{name}Some evaluations' answers were too large to read, so their changes have "
                "unpaired intervals, or none. The compare command pairs them."
            )
    for run in dict.fromkeys(part.track.run for part in parts):
        for folder in sorted(run.path.glob("eval/*")):
            if not folder.name.isdigit() and folder.is_dir():
                yield f"The eval command's scores in {run.name}/eval/{folder.name}."
    if drawn.is_thinned:
        yield "Long curves show the mean of neighbouring steps, inside a band of their extremes."
    if drawn.undrawn:
        names = wording.shortened(", ".join(drawn.undrawn), 2000)
        yield f"{wording.counted(len(drawn.undrawn), 'more metric')} in metrics.jsonl: {names}."
