"""Finds a source's files, and gives each to the reader of its format."""

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from opd_jax.data.reading import (
    compression,
    csv_rows,
    folders,
    json_rows,
    labels,
    locations,
    names,
    text_rows,
)
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import PlacedRow, Row, Unreadable
from opd_jax.errors import UserError, first_line

_ARROW_FORMATS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow stream"}
_ZIP = b"PK\x03\x04"
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook, or one with a password. Save it as plain xlsx.",
    rb"\x80": f"a pickle, which is never opened. Save it as {names.FORMATS}.",
    rb"(?s).{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it, and name the folder.",
    rb"version https://git-lfs": "a pointer to a file in Git LFS. Run `git lfs pull`.",
    rb"%PDF-|\{\\rtf": f"a document. Save its prompts as {names.FORMATS}.",
}
# A table's title or a prompt may start with a bracket.
_SURELY_JSON = re.compile(
    r'\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"([^"\\\n]|\\.)*("\s*(,\s*"|\]\s*$)|$))'
)


def read(source: str, layout: Layout, default_split: str) -> Iterator[PlacedRow]:
    """Reads a file, a glob or a folder, local or in Cloud Storage, in order of name."""
    paths = locations.matching(source)
    classes: labels.Names = {}
    if not paths:
        if (inside := locations.inside(source)) is not None:
            with _explaining_errors(source, layout):
                paths, classes = folders.choose(source, inside, default_split)
        elif source.startswith("gs://") or locations.WILDCARD.search(source):
            raise UserError(f"{layout.setting} is {source}, which matches no file. Check the path.")
        else:
            paths = [os.path.expanduser(source)]  # noqa: PTH111 - Opening it says what is wrong.
    for path in paths:
        yield from read_file(path, layout, default_split, classes)


def read_file(
    path: str, layout: Layout, default_split: str, classes: labels.Names
) -> Iterator[PlacedRow]:
    with _explaining_errors(path, layout), contextlib.ExitStack() as stack:
        for place, found in _parts(path, layout, default_split, stack):
            yield from zip(itertools.repeat(place), labels.named(found, classes))


@contextlib.contextmanager
def _explaining_errors(path: str, layout: Layout) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise UserError(f"{path}, {error}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from error
    except compression.Bomb:
        raise UserError(
            f"{path} unpacks to over the limit of {compression.MAX_RATIO:,} times its size. "
            "If you trust it, unpack it yourself."
        ) from None
    except (OSError, *compression.ERRORS) as error:
        reason = getattr(error, "strerror", None)
        fix = f"Set {layout.setting} to a {names.FORMATS} file, or to a folder of them."
        if not reason:
            reason, fix = first_line(error), "If it is damaged or cut short, copy it again."
        raise UserError(f"Cannot read the data file {path}: {reason}. {fix}") from error


def _parts(
    path: str, layout: Layout, default_split: str, stack: contextlib.ExitStack
) -> Iterable[tuple[str, Iterator[Row]]]:
    """The content says what a file is, where it can: names are often wrong, and pipes have none."""

    def seekable(file: Any) -> Any:
        return file if file.seekable() else stack.enter_context(locations.seekable_copy(file))

    file = stack.enter_context(locations.opened(path))
    # Peeked at, since a pipe cannot be read twice.
    if file.peek(8).startswith(compression.MAGICS):
        file = compression.unpacked(seekable(file))
    head = file.peek(512)[:512]
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise UserError(f"{path} is {what}")
    # The libraries of these two readers take a while to import.
    for magic, kind in _ARROW_FORMATS.items():
        if head.startswith(magic):
            from opd_jax.data.reading import arrow_rows

            return [(f"{path}, row", arrow_rows.read(seekable(file), kind, layout))]
    if head.startswith(_ZIP):
        from opd_jax.data.reading import sheet_rows

        return sheet_rows.read(seekable(file), path, layout, default_split)

    encoding, suffix = json.detect_encoding(head[:4]), names.format_of(path)
    text = stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if re.match(r"```\w*\s*\n", start):
        raise UserError(f"{path} is inside a Markdown fence. Remove the ``` lines around it.")
    if "json" in suffix or _SURELY_JSON.match(start) or (not suffix and start[:1] in "{["):
        found = json_rows.read(text, layout)
    elif suffix == "txt":
        found = text_rows.read(text, layout)
    else:
        found = csv_rows.read(text, layout, "\t" if suffix == "tsv" else ",")
    return [(f"{path}, line", found)]
