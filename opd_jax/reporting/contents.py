"""What a page is to hold: the whole report, or a few of its parts."""

import dataclasses
from collections.abc import Sequence

from opd_jax.errors import UserError, suggestion
from opd_jax.reporting.runs import Track

PARTS = ("verdict", "evaluation", "curves", "agreement", "loop", "gaps", "responses", "settings")


@dataclasses.dataclass(frozen=True)
class Contents:
    parts: tuple[str, ...] = PARTS
    # Each of these gets a chart.
    metrics: tuple[str, ...] = ()
    # In a notebook's frame: with no title, and no links, which would leave the frame's page.
    is_inline: bool = False


def inline(names: Sequence[str], tracks: Sequence[Track]) -> Contents:
    """Each name is a part's or a logged metric's. None at all is every part."""
    logged = {metric for track in tracks for metric in track.metrics}
    for name in names:
        if name not in PARTS and name not in logged:
            if "/" in name and not logged:
                raise UserError(f"There is no metric {name}: nothing is logged yet. Train first.")
            kind, known = ("logged metric", logged) if "/" in name else ("part", set(PARTS))
            raise UserError(f"The report has no {kind} {name}. {suggestion(name, known)}")
    parts = tuple(name for name in names if name in PARTS) if names else PARTS
    return Contents(parts, tuple(name for name in names if name not in PARTS), is_inline=True)
