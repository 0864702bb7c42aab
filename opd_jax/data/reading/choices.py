"""Writes a multiple-choice question's options as lettered lines, and its answer as a letter."""

import collections
import logging
import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from opd_jax.data.reading import cells, columns
from opd_jax.data.reading.cells import whole_text
from opd_jax.data.reading.rows import BadRow
from opd_jax.errors import UserError

_log = logging.getLogger(__name__)

# TruthfulQA and BIG-bench give each option a score, which is 1 if it is right.
SCORED = ("mc1_targets", "target_scores")
LISTS = ("choices", "options", "answer_choices", "answer_options", "endings", *SCORED)
# Beside options, these hold the answer too: the first are preferred to `answer`.
KEYS = ("answerkey", "answer_key", "answer_idx")
LATER_KEYS: tuple[str, ...] = ("answer_index", "correct", "correct_option", "correct_answer_id")
LATER_KEYS += ("correct_answer_num", "cop", "label", "gold_label", "gold", "target")

_ONE_OPTION = re.compile(
    r"(?:(?:option|choice|(?:mc_)?answer|ending|sol|op)[ _-]?(?P<n>\d\d?)?)?([a-j])?"
)
# GPQA and SciQ keep the right option apart.
_RIGHT = re.compile(r"correct[ _]answer")
_WRONG = re.compile(r"(?:incorrect[ _]answer|distractor)[ _]?\d")
_REPLIES = ("answer", "sol")
_LABEL = re.compile(r"\s*\(?([A-Za-z])(?: ?[):\uff0e\u3001]|\.(?![A-Za-z]\.))\s*")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_NUMBER = re.compile(r"-?\d{1,9}")

# The ways to read a number, in order of preference.
_FROM_0, _FROM_1, _TEXT = "a position from 0", "a position from 1", "an option's text"
# The first option's column in WinoGrande, Social IQa and Belebele, which count from 1.
_COUNTED_FROM_1 = ("option1", "option_1", "answera", "mc_answer1")

# The first column of the options, and that of the answer.
Kind = tuple[str, str]


class Options(NamedTuple):
    texts: list[str]
    # The data's own labels, such as ARC's "1" to "4", and the positions that it marks as right.
    labels: Sequence[str] = ()
    right: Sequence[int] = ()
    are_numbers: bool = False

    @property
    def lines(self) -> str:
        return "\n".join(f"{letter(n)}. {text}" for n, text in enumerate(self.texts))

    def are_listed_in(self, text: str) -> bool:
        """Tells whether a question has each option after its letter already."""
        return all(option in text for option in self.texts) and all(
            re.search(rf"(?i)\b{letter(n)}\W{{1,5}}{re.escape(option)}", text)
            for n, option in enumerate(self.texts)
        )


class Numbered(NamedTuple):
    """Holds the letter of an answer that is a number, by each reading that the row allows."""

    kind: Kind
    letters: dict[str, str]


def letter(position: int) -> str:
    """Returns A to Z, and then AA as in a spreadsheet."""
    rest, last = divmod(position, 26)
    return (letter(rest - 1) if rest else "") + string.ascii_uppercase[last]


def options_in(value: Any, key: str) -> Options | None:
    """Reads a list, a dictionary by letter, `text` beside `label`, or a list of such pairs."""
    value = cells.unpacked_collection(value)
    if isinstance(value, dict):
        fields = {columns.column_name(str(name)): inner for name, inner in value.items()}
        if isinstance(fields.get("text"), list):
            return _options(fields["text"], fields.get("label") or ())
        if isinstance(fields.get("choices"), list):
            marks = fields.get("labels") or ()
            return _shuffled(fields["choices"], [n for n, mark in enumerate(marks) if mark == 1])
        if key in SCORED:
            return _shuffled(list(value), [n for n, mark in enumerate(value.values()) if mark == 1])
        if not all(len(label) == 1 or label.isdigit() for label in fields):
            return None
        labels = sorted(fields, key=lambda label: (len(label), label))
        return _options([fields[label] for label in labels], labels)
    if not isinstance(value, list):
        return None
    if value and all(isinstance(item, dict) for item in value):
        texts = [item.get("text", item.get("value")) for item in value]
        return _options(texts, [item.get("label", item.get("key", "")) for item in value])
    return _options(value)


def spread_over(names: Collection[str]) -> list[str]:
    """Returns the columns that each hold one option, such as A to D or `option1`, in order."""
    keys = {columns.column_name(name): name for name in names}
    if (right := list(filter(_RIGHT.fullmatch, keys))) and any(map(_WRONG.fullmatch, keys)):
        return [keys[key] for key in (right[0], *sorted(filter(_WRONG.fullmatch, keys)))]
    families: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for key, name in keys.items():
        if (match := _ONE_OPTION.fullmatch(key)) and bool(match["n"]) != bool(match[2]):
            position = int(match["n"]) if match["n"] else ord(match[2]) - ord("a")
            families[key.removesuffix(match["n"] or match[2])][position] = name
    is_labelled = not keys.keys().isdisjoint((*KEYS, *LATER_KEYS))
    is_answered = is_labelled or not keys.keys().isdisjoint(columns.ANSWER)
    for family in sorted(families, key=len, reverse=True):
        # Without a label, `answer_a` and `answer_b` are two models' replies.
        found = families[family] if is_answered or not family.startswith(_REPLIES) else {}
        first = 0 if 0 in found or not family else 1
        count = next(n for n in range(len(found) + 1) if first + n not in found)
        if count > 1:
            return [found[first + n] for n in range(count)]
    # ReClor's and QuAIL's options. Without a label, these are all right answers.
    return [keys["answers"]] if is_labelled and "answers" in keys else []


def options_across(row: Mapping[str, Any], names: list[str], question: str) -> Options | None:
    values = [row[name] for name in names]
    if _RIGHT.fullmatch(columns.column_name(names[0])):
        # A prompt that has them all has put them in an order of its own.
        is_made = all(f" {whole_text(v)}" in question for v in values)
        return None if is_made and "\n" in question else _shuffled(values, [0])
    if len(names) == 1:
        listed = cells.texts(values[0]) if isinstance(values[0], str) else values[0]
        return _options(listed) if isinstance(listed, list) and len(listed) > 2 else None
    options, first = _options(values, names), columns.column_name(names[0])
    if not options or not (len(first) == 1 or first.startswith(_REPLIES)):
        return options
    answer = columns.first_value(row, columns.find((*columns.ANSWER, *KEYS, *LATER_KEYS), row))
    if isinstance(answer, str) and _LETTER.fullmatch(answer.strip()):
        return options
    if len(first) > 1:
        return options if columns.find((*KEYS, *LATER_KEYS), row) else None
    # Columns a and b may just as well be the operands of a sum.
    are_operands = all(t in question or re.fullmatch(r"-?[\d./]+", t) for t in options.texts)
    return None if are_operands else options


def _options(values: Sequence[Any], labels: Sequence[Any] = ()) -> Options | None:
    if any(isinstance(value, dict) for value in values):
        return None
    texts = [whole_text(value).strip() for value in values]
    # A table has as many cells as the question with the most options.
    while texts and not texts[-1]:
        texts.pop()
    marks = [_LABEL.match(text) for text in texts]
    if all(m and m[1].upper() == letter(n) and m.string[m.end() :] for n, m in enumerate(marks)):
        texts = [_LABEL.sub("", text, count=1) for text in texts]
    labels = [str(label).strip().upper() for label in labels]
    return Options(texts, labels, (), not isinstance(values[0], str)) if texts else None


def _shuffled(values: Sequence[Any], right: list[int]) -> Options | None:
    """Orders options by a hash, for data that would always have the right one first."""
    if not (options := _options(values)):
        return None
    texts, salt = options.texts, ascii(options.texts)
    order = sorted(range(len(texts)), key=lambda n: xxhash.xxh3_64_digest(f"{n}{salt}".encode()))
    return Options([texts[n] for n in order], right=[p for p, n in enumerate(order) if n in right])


class AnswerLetters:
    """Turns answers into the letters of their options.

    Whether 1 means A or B shows only over a whole source, so numbers wait for `settled`.
    """

    def __init__(self) -> None:
        # By kind of row: the readings that fit all so far, and a row on which two of them differ.
        self._readings: dict[Kind, set[str]] = {}
        self._doubts: dict[Kind, dict[frozenset[str], tuple[Any, Options]]] = {}
        self._answered_in_words: set[Kind] = set()

    def letter_of(self, value: Any, options: Options, kind: Kind) -> str | Numbered | None:
        """Returns None for an answer that names no option, and "" for one that is withheld.

        Rows of one `kind` have the same columns, and so are taken to count in the same way.
        """
        if isinstance(value, list) and len(value) != 1:
            found = [self.letter_of(item, options, kind) for item in value]
            return _joined([each for each in found if each]) if all(found) else None
        value = value[0] if isinstance(value, list) else value
        text, count = whole_text(value).strip(), len(options.texts)
        if text.upper() in options.labels:
            return letter(options.labels.index(text.upper()))
        if _NUMBER.fullmatch(text) or (isinstance(value, float) and value.is_integer()):
            return self._numbered(value, int(float(text)), options, kind)
        letters = [letter(n) for n in range(count)]
        if text in letters:
            return text
        if text in options.texts:
            self._answered_in_words.add(kind)
            return letter(options.texts.index(text))
        for mark in (_LETTER.fullmatch(text), _LABEL.match(text)):
            if mark and mark[1].upper() in letters:
                rest, position = text[mark.end() :], letters.index(mark[1].upper())
                if rest in ("", options.texts[position]):
                    return letters[position]
        loose = [option.casefold().rstrip(".") for option in options.texts]
        wanted = text.casefold().rstrip(".")
        return letter(loose.index(wanted)) if loose.count(wanted) == 1 else None

    def _numbered(self, value: Any, number: int, options: Options, kind: Kind) -> str | Numbered:
        positions = {_FROM_0: number, _FROM_1: number - 1}
        if str(number) in options.texts:
            positions[_TEXT] = options.texts.index(str(number))
        letters = {way: letter(n) for way, n in positions.items() if 0 <= n < len(options.texts)}
        if not letters and number == -1:
            return ""  # The label of a test split whose answers are withheld.
        if not letters:
            raise BadRow(
                f"the answer {number} is none of the {len(options.texts)} options. Correct it."
            )
        if not (fitting := self._readings.get(kind, set(letters)) & set(letters)):
            raise BadRow(
                f"the answer {number} can only be {' or '.join(letters)}, and earlier rows' can "
                f"only be {' or '.join(sorted(self._readings[kind]))}. Write them as letters."
            )
        self._readings[kind] = fitting
        for pair in ((_FROM_0, _FROM_1), (_FROM_0, _TEXT), (_FROM_1, _TEXT)):
            if fitting.issuperset(pair) and letters[pair[0]] != letters[pair[1]]:
                self._doubts.setdefault(kind, {}).setdefault(frozenset(pair), (value, options))
        return Numbered(kind, letters)

    def settled(self, source: str) -> dict[Kind, str]:
        """Returns the reading of each kind of row, and refuses a toss-up."""
        return {kind: self._reading(kind, source) for kind in self._readings}

    def _reading(self, kind: Kind, source: str) -> str:
        if _TEXT in self._readings[kind] and kind in self._answered_in_words:
            return _TEXT
        positions = (_FROM_1, _FROM_0) if kind[0] in _COUNTED_FROM_1 else (_FROM_0, _FROM_1)
        best, *others = (way for way in (*positions, _TEXT) if way in self._readings[kind])
        for other in reversed(others):
            if doubt := self._doubts.get(kind, {}).get(frozenset((best, other))):
                value, options = doubt
                complaint = (
                    f"In {source}, the answer {value!r} to the options {options.texts!r:.200} may "
                    f"be {best} or {other}, and no other row tells which."
                )
                # A number beside options that are text is a position wherever people store one.
                if other == _TEXT and (isinstance(value, str) or options.are_numbers):
                    raise UserError(f"{complaint} Write the answers as letters.")
                _log.warning("%s It is read as %s. Letters leave no doubt.", complaint, best)
                break
        return best


def _joined(parts: list[str | Numbered]) -> str | Numbered | None:
    """Makes one answer of several right options."""
    letters = [part for part in parts if isinstance(part, str)]
    numbered = [part for part in parts if isinstance(part, Numbered)]
    if not numbered or letters:
        return None if numbered else ", ".join(letters)
    ways = set.intersection(*(set(part.letters) for part in numbered))
    joined = {way: ", ".join(part.letters[way] for part in numbered) for way in ways}
    return Numbered(numbered[0].kind, joined)
