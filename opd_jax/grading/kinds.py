"""Reads the kinds of answer that are not mathematics. Each reader gives None for any other kind.

As mathematics, `listen` would equal `silent`, `2:30` would be a ratio and a date a subtraction.
"""

import contextlib
import datetime
import re
import string
import time
from typing import NamedTuple

from opd_jax.grading import notation

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
DATE = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|(?:{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?",
    re.IGNORECASE,
)
# With slashes, the month comes first where it can.
_DATE_FORMATS = (
    *("%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y"),
    *("%b %d %Y", "%d %b %Y", "%b %d", "%d %b"),
)
TIME = re.compile(
    r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?|(?= ?(?:[ap]\.? ?m|o'clock)))"
    r"(?: ?o'clock)?(?: ?([ap])\.? ?m\b\.?)?|(?a:noon|midnight)",
    re.IGNORECASE,
)
_IN_BASE = re.compile(
    r"\(?(-?[\dA-F]*\d[\dA-F]*(?:\.[\dA-F]+)?|[A-F]{2,})\)?"
    r"(?: ?_ ?\{? ?(\d+) ?\}?| \(?(?:in )?base[ -](\d+)\)?)"
)
_PREFIXED = re.compile(r"0(?:x([\da-f]+)|b([01]+)|o([0-7]+))", re.IGNORECASE)
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", string.digits)
_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_FORMULA = re.compile(rf"[\\^_=+*<>|]|^[-(\[]*\.?\d|\b(?:{notation.FUNCTIONS}|infinity|inf)\b")
_LIST_SEPARATOR = re.compile(r",? and |[,;] ?")


class Time(NamedTuple):
    hour: int
    minute: int
    second: int
    # "a" or "p", or None if the text leaves the half of the day open.
    half: str | None

    def matches(self, other: "Time") -> bool:
        """Says whether both can be the same time. `4:30` is `4:30 pm`, and is not `16:30`."""
        if self.half and other.half:
            return self._of_day() == other._of_day()
        return self[:3] == other[:3] or self._of_day() == other._of_day()

    def _of_day(self) -> tuple[int, int, int]:
        hour = self.hour % 12 + 12 * (self.half == "p") if self.half else self.hour
        return hour, self.minute, self.second


def truth(text: str) -> bool | None:
    return _TRUTH.get(notation.folded(text))


def date(text: str) -> datetime.date | None:
    """Reads a date. One without a year falls in 1900."""
    text = notation.spelled(text)
    if not DATE.fullmatch(text):
        return None
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)|,| of", "", text.lower()).replace("-", "/")
    text = re.sub(r"([a-z]{3})[a-z]*\.?", r"\1", text)
    for form in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            return datetime.date(*time.strptime(text, form)[:3])
    return None


def time_of_day(text: str) -> Time | None:
    text = notation.spelled(text).lower()
    match = TIME.fullmatch({"noon": "12 pm", "midnight": "12 am"}.get(text, text))
    if not match or int(match[1]) > 24:
        return None
    return Time(int(match[1]), int(match[2] or 0), int(match[3] or 0), match[4])


def in_base(text: str) -> tuple[str, int] | None:
    """Reads the digits and the base of a numeral that names its base."""
    text = re.sub("[₀-₉]+", lambda base: "_" + base[0].translate(_SUBSCRIPTS), text)
    text = notation.spelled(text)
    if match := _PREFIXED.fullmatch(text):
        return digits(text[2:]), {"x": 16, "b": 2, "o": 8}[text[1].lower()]
    match = _IN_BASE.fullmatch(text)
    # `2A_1` is a product with a variable, as its digits are not those of base 1.
    if not match or max(int(d, 16) for d in match[1] if d.isalnum()) >= int(match[2] or match[3]):
        return None
    return digits(match[1]), int(match[2] or match[3])


def in_base_ten(formula: str, base: int) -> str:
    """Writes out the numerals of one base, since math-verify would ignore their subscript."""
    if not 2 <= base <= 16:
        return formula
    numeral = rf"(?<![\w.])([{'0123456789ABCDEF'[:base]}]+)_(?:{base}(?!\d)|\{{{base}\}})"
    return re.sub(numeral, lambda match: str(int(match[1], base)), formula)


def digits(numeral: str) -> str:
    return numeral.upper().lstrip("0") or "0"


def is_phrase(text: str) -> bool:
    """Says whether the text is words, and not a formula such as `ab`, `xyz` or `mgh`."""
    spelled = notation.spelled(text)
    if _FORMULA.search(spelled):
        return False
    words = re.findall(r"[^\W\d_]{2,}", spelled)
    return any(spelled != text or _is_word(word) for word in words)


def _is_word(letters: str) -> bool:
    if not letters.isascii() or letters.istitle() or letters.isupper():
        return not re.search("[\u0370-\u03ff]", letters) or len(letters) > 3
    is_long = len(letters) > (2 if re.search("[aeiouy]", letters) else 3)
    return is_long and letters not in string.ascii_lowercase


def phrases(text: str) -> list[str]:
    """Returns the items of a list of words, sorted, without case, punctuation or articles."""
    return sorted(map(notation.folded, _LIST_SEPARATOR.split(notation.spelled(text))))
