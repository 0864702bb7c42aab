"""Reads the options of a multiple-choice question, and which of them an answer picks."""

import functools
import re
import string
from collections.abc import Mapping

from opd_jax.grading import notation

Options = Mapping[str, str]

_LABEL = re.compile(r"(?<![^\s$])(?:\(([A-Za-z])\)|([A-Za-z])(?: ?\)|[.:](?=\s)))")
_LEAD_IN = r"(?i:(?:option|choice|letter|answer)s?:? )?"
# A letter, alone or before its option's text.
_PICK = re.compile(
    rf"{_LEAD_IN}(?:[(\[] ?(?P<enclosed>[A-Za-z]) ?[)\]][.:]? ?"
    r"|(?P<plain>[A-Za-z])(?:$|\) ?|[.:](?: |$)| [-\u2013\u2014] | (?=\()))(?P<text>.*)"
)
_SEVERAL = re.compile(rf"{_LEAD_IN}((?:\(?[A-Z]\)?(?:,? and |, ?| )?)+)")
_ANOTHER = re.compile(r"\([A-Z]\)|(?:^|\b(?:or|and) |[,/] ?)[A-J](?:[).,]|$)|^or\b")


# Extraction and comparison both ask, for each of a prompt's responses.
@functools.lru_cache(maxsize=256)
def options_of(prompt: str) -> Options:
    """Returns the last run of texts labelled A, B and so on, by their capital letters."""
    text = notation.unwrapped(prompt)
    run: list[re.Match[str]] = []
    found = run
    for label in _LABEL.finditer(text):
        place = string.ascii_uppercase.index((label[1] or label[2]).upper())
        # In "A. vitamin B.", the second letter labels nothing.
        if run and _opens_line(run[0]) and not _opens_line(label) and not label[0].endswith(")"):
            continue
        if place == 0:
            run = []
        if place == len(run):
            run.append(label)
            found = run if len(run) > 1 else found
    if len(found) < 2:
        return {}
    ends = [label.start() for label in found[1:]] + [len(text)]
    return {
        letter: notation.bare(text[label.end() : end].strip().partition("\n")[0]).rstrip(",;")
        for letter, label, end in zip(string.ascii_uppercase, found, ends, strict=False)
    }


def _opens_line(label: re.Match[str]) -> bool:
    return label.start() == 0 or label.string[label.start() - 1] == "\n"


def pick(answer: str) -> tuple[str, str] | None:
    """Returns the capital letter that a bare answer opens with, and the text after it."""
    match = _PICK.fullmatch(notation.spelled(answer))
    if not match:
        return None
    return (match["enclosed"] or match["plain"]).upper(), match["text"]


def letters(answer: str) -> frozenset[str]:
    """Returns the letters of a bare answer that is nothing else, such as `AC` or `A and C`."""
    match = _SEVERAL.fullmatch(notation.spelled(answer))
    return frozenset(re.findall("[A-Z]", match[1]) if match else ())


def named(text: str, options: Options) -> str | None:
    """Returns the letter of the option that has this text."""
    for form in (notation.spelled, notation.folded):
        found = [letter for letter, option in options.items() if form(option) == form(text) != ""]
        if len(found) == 1:
            return found[0]
    return None


def contradicts(letter: str, text: str, options: Options) -> bool:
    """Says whether the text after a letter brings in another option."""
    other = named(text.removeprefix("(").removesuffix(")"), options) or named(text, options)
    return other != letter if other else bool(_ANOTHER.search(text))


def letters_meant(reference: str, options: Options) -> frozenset[str]:
    """Returns the letters that a bare reference stands for. There are none if it is no choice."""
    if picked := pick(reference):
        letter, text = picked
        spelled = notation.spelled(reference)
        # Without options, `x` is a variable, `f (x)` a function and `E. coli` a name.
        is_marked = re.fullmatch(r"[A-J]|\([a-j]\)|\(?[A-J]\)(?: [^-+].*)?", spelled)
        if is_marked or (letter in options and (not text or named(text, options) == letter)):
            return frozenset(letter)
    several = letters(reference)
    if several and several <= options.keys() and not named(reference, options):
        return several
    return frozenset(named(reference, options) or "")
