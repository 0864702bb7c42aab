"""Finds a source's files, unpacks them, and gives each to the reader of its format."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from opd_jax.data.reading import csv_rows, json_rows, locations, rows, splits
from opd_jax.data.reading.row_parser import RowParser
from opd_jax.data.reading.rows import PlacedRow, Row, UnreadableFile
from opd_jax.errors import UserError, first_line

_ARROW_FORMATS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow stream"}
_ZIP = b"PK\x03\x04"
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook, or one with a password. Save it as plain xlsx.",
    rb"\x80": f"a pickle, which is never opened. Save it as {splits.FORMATS}.",
    rb"(?s).{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it, and name the folder.",
    rb"version https://git-lfs": "a pointer to a file in Git LFS. Run `git lfs pull`.",
    rb"%PDF-|\{\\rtf": f"a document. Save its prompts as {splits.FORMATS}.",
}
# A table's title or a prompt may start with a bracket.
_SURELY_JSON = re.compile(
    r'\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"([^"\\\n]|\\.)*("\s*(,\s*"|\]\s*$)|$))'
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RATIO = 1000
_ALWAYS_ALLOWED_BYTES = 2**25
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # pzstd starts with a frame that holds no data.
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
_PACKED_MAGICS = tuple(_OPENERS)
_UNPACKING_ERRORS = EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError


def read(source: str, parser: RowParser, default_split: str) -> Iterator[PlacedRow]:
    """Reads a file, a glob or a folder, local or in Cloud Storage, in order of name."""
    paths = locations.matching(source)
    classes: rows.ClassNames = {}
    if not paths:
        if (inside := locations.inside(source)) is not None:
            with _explaining_errors(source, parser):
                paths, classes = splits.files_in_folder(source, inside, default_split)
        elif source.startswith("gs://") or locations.WILDCARD.search(source):
            raise UserError(f"{parser.setting} is {source}, which matches no file. Check the path.")
        else:
            paths = [os.path.expanduser(source)]  # noqa: PTH111 - Opening it says what is wrong.
    for path in paths:
        yield from read_file(path, parser, default_split, classes)


def read_file(
    path: str, parser: RowParser, default_split: str, classes: rows.ClassNames
) -> Iterator[PlacedRow]:
    with _explaining_errors(path, parser), contextlib.ExitStack() as stack:
        for place, found in _parts(path, parser, default_split, stack):
            yield from zip(itertools.repeat(place), rows.with_class_names(found, classes))


@contextlib.contextmanager
def _explaining_errors(path: str, parser: RowParser) -> Iterator[None]:
    try:
        yield
    except UnreadableFile as error:
        raise UserError(f"{path}, {error}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from error
    except _Bomb:
        raise UserError(
            f"{path} unpacks to over the limit of {MAX_RATIO:,} times its size. "
            "If you trust it, unpack it yourself."
        ) from None
    except (OSError, *_UNPACKING_ERRORS) as error:
        reason = getattr(error, "strerror", None)
        fix = f"Set {parser.setting} to a {splits.FORMATS} file, or to a folder of them."
        if not reason:
            reason, fix = first_line(error), "If it is damaged or cut short, copy it again."
        raise UserError(f"Cannot read the data file {path}: {reason}. {fix}") from error


def _parts(
    path: str, parser: RowParser, default_split: str, stack: contextlib.ExitStack
) -> Iterable[tuple[str, Iterator[Row]]]:
    """Picks a reader by the file's content where it can: names are often wrong, or missing."""

    def seekable(file: Any) -> Any:
        return file if file.seekable() else stack.enter_context(locations.seekable_copy(file))

    file = stack.enter_context(locations.opened(path))
    # Peeked at, since a pipe cannot be read twice.
    if file.peek(8).startswith(_PACKED_MAGICS):
        file = io.BufferedReader(_Unpacked(seekable(file)), 2**16)
    head = file.peek(512)[:512]
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise UserError(f"{path} is {what}")
    # The libraries of these two readers take a while to import.
    for magic, kind in _ARROW_FORMATS.items():
        if head.startswith(magic):
            from opd_jax.data.reading import arrow_rows

            return [(f"{path}, row", arrow_rows.read(seekable(file), kind, parser))]
    if head.startswith(_ZIP):
        from opd_jax.data.reading import sheet_rows

        return sheet_rows.read(seekable(file), path, parser, default_split)

    encoding, suffix = json.detect_encoding(head[:4]), splits.format_of(path)
    text = stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if re.match(r"```\w*\s*\n", start):
        raise UserError(f"{path} is inside a Markdown fence. Remove the ``` lines around it.")
    if "json" in suffix or _SURELY_JSON.match(start) or (not suffix and start[:1] in "{["):
        found = json_rows.read(text, parser)
    elif suffix == "txt":
        found = csv_rows.read_lines(text, parser)
    else:
        found = csv_rows.read(text, parser, "\t" if suffix == "tsv" else ",")
    return [(f"{path}, line", found)]


class _Bomb(Exception):
    """The file unpacks to more than honest data does."""


class _Unpacked(io.RawIOBase):
    """Unpacks a seekable file as it is read, up to `MAX_RATIO` times its size."""

    def __init__(self, file: Any) -> None:
        head = file.peek(8)
        opener = next(opener for magic, opener in _OPENERS.items() if head.startswith(magic))
        self._packed, self._stream, self._size = file, opener(file, "rb"), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._size += count
        if self._size > max(_ALWAYS_ALLOWED_BYTES, MAX_RATIO * self._packed.tell()):
            raise _Bomb
        return count
