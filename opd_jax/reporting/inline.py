"""The report, or parts of it, in a notebook's cell."""

import dataclasses
import html
from collections.abc import Iterable

from opd_jax.errors import UserError
from opd_jax.reporting import contents, page

# Where a front end drops this, the frame keeps its first height and scrolls.
_FIT = (
    "const root = this.contentDocument.documentElement;"
    "const fit = () => { this.style.height = root.offsetHeight + 1 + 'px'; };"
    "new this.contentWindow.ResizeObserver(fit).observe(root);"
)


@dataclasses.dataclass(frozen=True, repr=False)
class View:
    """A notebook shows it when it is a cell's last expression, or is passed to `display`."""

    # A whole document.
    html: str

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and its content policy apart from the notebook's.
        return (
            '<iframe title="Distillation report" style="width: 100%; height: 600px; border: 0" '
            f'onload="{html.escape(_FIT)}" srcdoc="{html.escape(self.html)}"></iframe>'
        )

    def __repr__(self) -> str:
        return "<a report for a notebook to show; opd_jax.report writes it to a file>"


def view(*workdirs: page.Workdirs, only: str | Iterable[str] = ()) -> View:
    """The report on a run, or comparing several, for a notebook to show. It writes no file.

    `only` names parts, and logged metrics such as `train/loss`. The parts are `verdict`,
    `evaluation`, `curves`, the paper's three figures `agreement`, `loop` and `gaps`, `responses`
    and `settings`.
    """
    names = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"only is {only!r}. Give names, as in only=['verdict', 'train/loss'].")
    paths = page.locate(workdirs, "view")
    return View(page.render(paths, lambda tracks: contents.inline(names, tracks)))
