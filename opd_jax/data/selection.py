"""Decides which of a source's rows become problems, and says what it left out."""

import collections
import logging
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from opd_jax.config.schema import Data
from opd_jax.data import instructions
from opd_jax.data.problem_table import Entry, ProblemTable
from opd_jax.data.reading import conversations, rows
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import BadRow, PlacedRow
from opd_jax.errors import UserError

_log = logging.getLogger(__name__)

# Cyrillic to Khmer, then Chinese, Japanese and Korean. Greek is left out: it is mathematics too.
_OTHER_SCRIPTS = re.compile("[\u0400-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_MANY_DUPLICATES = 0.1
_PROBLEMS_SAMPLED = 100


class Selection:
    def __init__(self, settings: Data, layout: Layout) -> None:
        self._settings, self._layout = settings, layout
        self.table = ProblemTable(settings.template)
        self.skipped: collections.Counter[str] = collections.Counter()
        self._first_broken = ""
        self._seen: set[int] | None = set() if settings.drop_duplicates else None
        self._instructions = instructions.chosen(settings)

    def take(self, placed_rows: Iterable[PlacedRow]) -> None:
        for place, (number, row) in placed_rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                if not (entries := self._layout.problems(row)):
                    self.skipped["weight 0"] += 1
                for entry in entries:
                    self._add(entry)
            except BadRow as error:
                complaint = f"{place} {number}: {error}"
                if not self._settings.skip_broken_rows:
                    raise UserError(complaint) from None
                self.skipped[error.cause] += 1
                self._first_broken = self._first_broken or f" The first broken one: {complaint}"

    def _add(self, entry: Entry) -> None:
        messages = entry.messages
        if self._instructions:
            messages = instructions.strip_messages(messages, self._instructions)
            if not conversations.has_question(messages):
                raise BadRow("the prompt is an instruction alone. Remove the row.", "no prompt")
            entry = Entry(messages, *entry[1:])
        size = len(entry.privileged or "") + len(entry.response or "")
        for message in messages:
            text = message["content"]
            size += len(text)
            if self._settings.english_only and not text.isascii() and _OTHER_SCRIPTS.search(text):
                self.skipped["not English"] += 1
                return
        if size > rows.MAX_ROW_CHARACTERS:
            raise BadRow(f"{rows.TOO_LARGE}. Shorten it or remove it.")
        try:
            if not self.table.add(entry, self._seen):
                self.skipped["duplicate"] += 1
        except UnicodeEncodeError:
            raise BadRow("a \\u escape is half of a character. Complete it or remove it.") from None
        except OSError as error:
            raise UserError(
                f"Cannot keep the prompts in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from error

    def report(self) -> None:
        """Refuses a source that gave nothing, and says what was skipped."""
        source, section = self._settings.source, self._layout.section
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in self.skipped.most_common())
        if not self.table and causes:
            fix = f" Set {section}.english_only=False." * ("not English" in self.skipped)
            fix = self._first_broken or fix
            raise UserError(f"Every row of {source} was skipped ({causes}).{fix}")
        if not self.table:
            raise UserError(f"The data in {source} is empty. Write rows like {rows.EXAMPLE}")
        if self._settings.answer_key and not self._layout.answer_column_seen:
            raise UserError(
                f"{section}.answer_key is {self._settings.answer_key!r}, but no row of {source} "
                "has a value there. Set it to the answer's column, or leave it empty."
            )
        self._layout.questions.require_filled()
        self.table.readings = self._layout.answers.settled(source)
        if causes:
            _log.warning(
                "Kept %s problems of %s and skipped %s (%s).%s",
                f"{len(self.table):,}",
                source,
                f"{self.skipped.total():,}",
                causes,
                self._first_broken,
            )
        self._warn_of_likely_mistakes()

    def _warn_of_likely_mistakes(self) -> None:
        source, section = self._settings.source, self._layout.section
        repeats = len(self.table) - len(
            np.unique(self.table.response_keys or self.table.prompt_keys)
        )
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
    """Pasted text can look ordinary and yet give other tokens."""
    is_spaced_so = any(part.count("\xa0") > part.count(" ") for part in text.split("\n\n"))
    return is_spaced_so or not unicodedata.is_normalized("NFC", text)
