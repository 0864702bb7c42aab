"""Turns `data.source` into problems, and says which rows it left out."""

import collections
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from opd_jax.config import schema
from opd_jax.data import builtin, instructions, problem_table
from opd_jax.data.problem import Problem
from opd_jax.data.problem_table import ProblemTable, ProblemTuple
from opd_jax.data.reading import conversations, files, hub, locations, rows, splits, tfds
from opd_jax.data.reading.row_parser import RowParser
from opd_jax.data.reading.rows import BadRow, PlacedRow
from opd_jax.errors import UserError

_SCHEME = re.compile(r"\s*(gs://|hf:|tfds:|builtin:)")

_log = logging.getLogger(__name__)

# Cyrillic to Khmer, then Chinese, Japanese and Korean. Greek is left out: it is mathematics too.
_OTHER_SCRIPTS = re.compile("[\u0400-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_MANY_DUPLICATES = 0.1
_PROBLEMS_SAMPLED = 100


def load(
    settings: schema.Data,
    setting: str = "data.source",
    *,
    default_split: str = "train",
    responses: bool = False,
) -> Sequence[Problem]:
    """Returns the source's problems, each inside the template: a list, unless there are very many.

    Messages call the source `setting`, and take other keys to be in the same section.
    `default_split` is read if a source has several and names none.
    With `responses`, a row that has no response is broken.
    """
    parser = RowParser(settings, setting, responses)
    selection = _Selection(settings, parser)
    parts = split(settings.source) or [""]
    for source in parts:
        found = iter(_rows(source, parser, default_split))
        first = list(itertools.islice(found, 1))
        if not first and len(parts) > 1:
            raise UserError(f"The data in {source} is empty. Remove it from {setting}.")
        selection.take(itertools.chain(first, found))
    selection.report()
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
    """Returns a name for metrics and files, such as `gsm8k` for `hf:openai/gsm8k:test`.

    Two sources can have the same one.
    """
    if parts := hub.SYNTAX.fullmatch(source):
        name = parts["name"].rpartition("/")[2]
    elif parts := tfds.SYNTAX.fullmatch(source):
        name = parts["name"]
    else:
        path = splits.SUFFIX.sub("", source.removeprefix("builtin:"))
        # A glob such as `aime/*.json` takes the name of its folder.
        stems = (locations.WILDCARD.split(part)[0] for part in reversed(re.split(r"[/\\]", path)))
        name = next((stem for stem in stems if re.search(r"[^\W_]", stem)), "")
    return re.sub(r"[^\w.-]+", "_", name).strip("._-")[:60] or "data"


def _rows(source: str, parser: RowParser, default_split: str) -> Iterable[PlacedRow]:
    fix = (
        f"Set it to a {splits.FORMATS} file or a folder of them (a path, a glob or gs://), "
        "hf:NAME, tfds:NAME, or builtin:word_problems for a trial."
    )
    if not source:
        raise UserError(f"{parser.setting} is empty. {fix}")
    if source.startswith("builtin:"):
        made = builtin.generate(source.removeprefix("builtin:"))
        return ((f"{source}, row", row) for row in enumerate(made, 1))
    if not re.match(r"(?!gs://)[a-z0-9]{2,}:", source) or Path(source).exists():
        return files.read(source, parser, default_split)
    if source.startswith("hf:"):
        return hub.read(source, parser, default_split)
    if source.startswith("tfds:"):
        return tfds.read(source, parser, default_split)
    raise UserError(f"{parser.setting} is {source}, a kind of source that is not supported. {fix}")


class _Selection:
    def __init__(self, settings: schema.Data, parser: RowParser) -> None:
        self._settings, self._parser = settings, parser
        self.table = ProblemTable(settings.template)
        self._skipped: collections.Counter[str] = collections.Counter()
        self._first_broken = ""
        self._seen: set[int] | None = set() if settings.drop_duplicates else None
        self._instructions = instructions.chosen(settings)

    def take(self, placed_rows: Iterable[PlacedRow]) -> None:
        for place, (number, row) in placed_rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                if not (entries := self._parser.problems(row)):
                    self._skipped["weight 0"] += 1
                for entry in entries:
                    self._add(entry)
            except BadRow as error:
                complaint = f"{place} {number}: {error}"
                if not self._settings.skip_broken_rows:
                    raise UserError(complaint) from None
                self._skipped[error.cause] += 1
                self._first_broken = self._first_broken or f" The first broken one: {complaint}"

    def _add(self, entry: ProblemTuple) -> None:
        messages = entry.messages
        if self._instructions:
            messages = instructions.strip_messages(messages, self._instructions)
            if not conversations.has_question(messages):
                raise BadRow("the prompt is an instruction alone. Remove the row.", "no prompt")
            entry = ProblemTuple(messages, *entry[1:])
        size = len(entry.privileged or "") + len(entry.response or "")
        for message in messages:
            text = message["content"]
            size += len(text)
            if self._settings.english_only and not text.isascii() and _OTHER_SCRIPTS.search(text):
                self._skipped["not English"] += 1
                return
        if size > rows.MAX_ROW_CHARACTERS:
            raise BadRow(f"{rows.TOO_LARGE}. Shorten it or remove it.")
        try:
            if not self.table.add(entry, self._seen):
                self._skipped["duplicate"] += 1
        except UnicodeEncodeError:
            raise BadRow("a \\u escape is half of a character. Complete it or remove it.") from None
        except OSError as error:
            raise UserError(
                f"Cannot keep the prompts in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from error

    def report(self) -> None:
        """Refuses a source that gave nothing, and says what was skipped."""
        source, section = self._settings.source, self._parser.section
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in self._skipped.most_common())
        if not self.table and causes:
            fix = f" Set {section}.english_only=False." * ("not English" in self._skipped)
            fix = self._first_broken or fix
            raise UserError(f"Every row of {source} was skipped ({causes}).{fix}")
        if not self.table:
            raise UserError(f"The data in {source} is empty. Write rows like {rows.EXAMPLE}")
        if self._settings.answer_key and not self._parser.answer_column_seen:
            raise UserError(
                f"{section}.answer_key is {self._settings.answer_key!r}, but no row of {source} "
                "has a value there. Set it to the answer's column, or leave it empty."
            )
        self._parser.builder.require_filled()
        self.table.readings = self._parser.answers.settled(source)
        if causes:
            _log.warning(
                "Kept %s problems of %s and skipped %s (%s).%s",
                f"{len(self.table):,}",
                source,
                f"{self._skipped.total():,}",
                causes,
                self._first_broken,
            )
        self._warn_of_likely_mistakes()

    def _warn_of_likely_mistakes(self) -> None:
        source, section = self._settings.source, self._parser.section
        distinct = np.unique(self.table.response_keys or self.table.prompt_keys)
        repeats = len(self.table) - len(distinct)
        if repeats > _MANY_DUPLICATES * len(self.table):
            _log.warning(
                "%s of the %s prompts of %s are duplicates. Set %s.drop_duplicates=True to keep "
                "one of each.",
                f"{repeats:,}",
                f"{len(self.table):,}",
                source,
                section,
            )
        sample = [problem.text for problem in self.table[:_PROBLEMS_SAMPLED]]
        if self._settings.template and any(instructions.strip(text) != text for text in sample):
            _log.warning(
                "The prompts of %s carry an instruction of their own, and the template adds to "
                "it. Set %s.strip_instruction=True to remove theirs.",
                source,
                section,
            )
        if pasted := [text for text in sample if _has_look_alikes(text)]:
            _log.warning(
                "The prompt %.60a of %s has no-break spaces between its words, or characters not "
                "in Unicode's composed form (NFC). The models see them as written: replace them.",
                pasted[0],
                source,
            )


def _has_look_alikes(text: str) -> bool:
    """Tells whether a text, as pasted ones may, looks ordinary and yet gives other tokens."""
    is_spaced_so = any(part.count("\xa0") > part.count(" ") for part in text.split("\n\n"))
    return is_spaced_so or not unicodedata.is_normalized("NFC", text)
