"""Turns `data.source` into problems."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from opd_jax.config import schema
from opd_jax.data import builtin, problem_table
from opd_jax.data.problem import Problem
from opd_jax.data.reading import files, hub, locations, names, tfds
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import PlacedRow
from opd_jax.data.selection import Selection
from opd_jax.errors import UserError

_SCHEME = re.compile(r"\s*(gs://|hf:|tfds:|builtin:)")


def load(
    settings: schema.Data,
    setting: str = "data.source",
    *,
    default_split: str = "train",
    skipped: collections.Counter[str] | None = None,
    responses: bool = False,
) -> Sequence[Problem]:
    """The source's problems, each inside the template: a list, unless there are very many.

    Messages call the source `setting`, and take other keys to be in the same section.
    `default_split` is read if a source has several and names none.
    `skipped` gains the number of rows that were left out, by cause.
    With `responses`, a row that has no response is broken.
    """
    layout = Layout(settings, setting, responses)
    selection = Selection(settings, layout)
    parts = split(settings.source) or [""]
    for source in parts:
        found = iter(_rows(source, layout, default_split))
        first = list(itertools.islice(found, 1))
        if not first and len(parts) > 1:
            raise UserError(f"The data in {source} is empty. Remove it from {setting}.")
        selection.take(itertools.chain(first, found))
    selection.report()
    if skipped is not None:
        skipped.update(selection.skipped)
    table = selection.table
    return list(table) if len(table) <= problem_table.SMALL else table


def split(sources: str) -> list[str]:
    """Returns the sources between the commas. A comma within a path that exists is part of it."""
    pieces, found = sources.split(","), []
    while pieces:
        own = 1 + len(list(itertools.takewhile(lambda p: not _SCHEME.match(p), pieces[1:])))
        # Spaces at the ends of a path are kept only if it exists with them.
        paths = (
            (count, path)
            for count in range(own, 0, -1)
            for joined in [",".join(pieces[:count])]
            for path in dict.fromkeys([joined.strip(), joined])
            if path != pieces[0].strip() and path.strip(", ")
        )
        count, source = next(
            ((count, path) for count, path in paths if locations.exists(path)),
            (1, pieces[0].strip()),
        )
        found += [source] * bool(source)
        del pieces[:count]
    return found


def short_name(source: str) -> str:
    """A name for metrics and files: `gsm8k` for `data/gsm8k.jsonl.gz` and `hf:openai/gsm8k:test`.

    Two sources can have the same one.
    """
    if parts := hub.SYNTAX.fullmatch(source):
        name = parts["name"].rpartition("/")[2]
    elif parts := tfds.SYNTAX.fullmatch(source):
        name = parts["name"]
    else:
        path = names.SUFFIX.sub("", source.removeprefix("builtin:"))
        # A glob such as `aime/*.json` takes the name of its folder.
        stems = (locations.WILDCARD.split(part)[0] for part in reversed(re.split(r"[/\\]", path)))
        name = next((stem for stem in stems if re.search(r"[^\W_]", stem)), "")
    return re.sub(r"[^\w.-]+", "_", name).strip("._-")[:60] or "data"


def _rows(source: str, layout: Layout, default_split: str) -> Iterable[PlacedRow]:
    fix = (
        f"Set it to a {names.FORMATS} file or a folder of them (a path, a glob or gs://), "
        "hf:NAME, tfds:NAME, or builtin:word_problems for a trial."
    )
    if not source:
        raise UserError(f"{layout.setting} is empty. {fix}")
    if source.startswith("builtin:"):
        made = builtin.generate(source.removeprefix("builtin:"))
        return ((f"{source}, row", row) for row in enumerate(made, 1))
    if not re.match(r"(?!gs://)[a-z0-9]{2,}:", source) or Path(source).exists():
        return files.read(source, layout, default_split)
    if source.startswith("hf:"):
        return hub.read(source, layout, default_split)
    if source.startswith("tfds:"):
        return tfds.read(source, layout, default_split)
    raise UserError(f"{layout.setting} is {source}, a kind of source that is not supported. {fix}")
