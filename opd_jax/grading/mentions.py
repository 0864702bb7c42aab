"""Finds the places in a sentence that could be an answer of the reference's kind."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opd_jax.grading import choices, kinds, notation, quantities


class Mention(NamedTuple):
    start: int
    end: int
    text: str
    # It follows an equals sign.
    computed: bool = False


class Kind(NamedTuple):
    """Says how the answers of one kind are found."""

    find: Callable[[str], Iterator[Mention]]
    # They are worked out, by way of other values of the same kind.
    is_worked: bool = False
    is_number: bool = False
    is_choice: bool = False
    # How many values the reference lists.
    parts: int = 1


DELIMITED = (
    r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
    r"|\$(?=\S)[^$\n]{0,500}[^\s$]\$(?!\d)"
)
_PROSE_WORD = r"[^\W\d_]{2}|(?<=')[a-z]|[aAI] [a-z]{2}|[a-zA-Z]['&][a-zA-Z]|[a-zA-Z]-[a-z]{3}"
# A run of anything but words.
_FORMULA = re.compile(
    rf"(?:{DELIMITED}|\\[a-zA-Z]+|\{{[^{{}}]*\}}|\b(?:{notation.FUNCTIONS})\b"
    rf"|(?<=\d)[a-zA-Z]+|(?<![a-zA-Z])(?!{_PROSE_WORD})[a-zA-Z]"
    r"|(?!: |; | \((?:[a-zA-Z]{2}|(?<=[\d%] \()[$\d])| [\u2013\u2014] )[^\w'\"]|[\d_π²³₀-₉])+"
)
_RESULT = re.compile(r"(?<![<>!])=>?|≈|\\approx")
_TRUTH = re.compile(r"\b(?:yes|true|false)\b|\bno\b(?! [a-z])", re.IGNORECASE)
_LETTER = re.compile(
    r"\(([A-Za-z])\)|(?<![\w'°-])(?![AI] (?!is\b|or\b|and\b|because\b)[a-z])([A-Z])(?![\w'-])"
    r"|(?:^|(?<=is )|(?<=: )|(?<=ption ))([a-z])(?=\)|$)"
)
_COPULA = r"(?:is|are|was|were|be)"
_BEFORE_PHRASE = re.compile(
    rf"(?:^|[:,]|'s|\b(?:{_COPULA}|appears|looks|called|named|as|by|in|at|on|from))\W*"
    r"(?:(?:usually|typically|indeed) )?(?:(?:the (?:city|town|state|country) of|the|an?) )?\W*$",
    re.IGNORECASE,
)
_AFTER_PHRASE = re.compile(
    r"\W*$|\W*, (?!or\b|and\b)[a-z]+ | (?:in|on|around|during|and it|[-\u2013\u2014] the) "
)
_ASIDE = re.compile(r"(?<=\w)(?:, (?:which|who|where)\b| because\b| \()")


def kind_of(reference: str, options: choices.Options) -> Kind:
    """Returns the kind of a bare reference."""
    if letters := choices.letters_meant(reference, options):
        return Kind(functools.partial(_options, options), is_choice=True, parts=len(letters))
    if kinds.truth(reference) is not None:
        return Kind(functools.partial(_matches, _TRUTH))
    if kinds.date(reference):
        return Kind(functools.partial(_matches, kinds.DATE), is_worked=True)
    if kinds.time_of_day(reference):
        return Kind(functools.partial(_matches, kinds.TIME), is_worked=True)
    value = quantities.split(reference).value
    if kinds.is_phrase(value):
        return Kind(functools.partial(_phrases, reference))
    is_number, parts = not notation.has_variable(value), notation.count_parts(value)
    return Kind(functools.partial(_formulas, value), True, is_number, parts=parts)


def _matches(pattern: re.Pattern[str], sentence: str) -> Iterator[Mention]:
    for match in pattern.finditer(sentence):
        if not sentence[match.end() : match.end() + 1].isalnum():
            yield Mention(*match.span(), match[0])


def _options(options: choices.Options, sentence: str) -> Iterator[Mention]:
    """Finds letters and the options' own texts, and gives both as letters."""
    found: list[Mention] = []

    def add(match: re.Match[str], letter: str) -> None:
        if not any(match.start() < m.end and m.start < match.end() for m in found):
            found.append(Mention(*match.span(), letter))

    for letter, text in sorted(options.items(), key=lambda option: -len(option[1])):
        if text and text.upper() not in options:
            for match in _occurrences(text, sentence):
                add(match, letter)
    for match in _LETTER.finditer(sentence):
        if (letter := "".join(match.groups("")).upper()) in (options or "ABCDEFGHIJ"):
            add(match, letter)
    yield from sorted(found)


def _occurrences(text: str, sentence: str) -> Iterator[re.Match[str]]:
    whole = rf"(?<![\w.-]){re.escape(notation.spelled(text))}(?![\w-]|[.,]\d)"
    return re.finditer(whole, sentence, re.IGNORECASE)


def _phrases(reference: str, sentence: str) -> Iterator[Mention]:
    """Finds the reference as a subject or a complement, or else whatever is the complement."""
    sentence = sentence if _ASIDE.search(reference) else _ASIDE.split(sentence)[0]
    for match in _occurrences(re.sub(r"(?i)^(?:the|an?) ", "", reference), sentence):
        before, after = sentence[: match.start()], sentence[match.end() :]
        is_subject = re.fullmatch(r"(?i)(?:\w+, )?(?:the |an? )?\W*", before) and re.match(
            rf"\W* (?:{_COPULA}|has|had|wrote|won|[a-z]+ed)\b", after
        )
        ends = _AFTER_PHRASE.match(after)
        if is_subject or (ends and _BEFORE_PHRASE.search(before) and "," not in before[-6:]):
            yield Mention(*match.span(), match[0])
            return
    complement = re.split(rf"\b{_COPULA}:? |: ", sentence)[-1]
    if complement != sentence or len(sentence.split()) <= len(reference.split()) + 2:
        yield Mention(len(sentence) - len(complement), len(sentence), complement)


def _formulas(reference: str, sentence: str) -> Iterator[Mention]:
    """Finds numbers and formulas, each with its unit. Of a calculation, it gives the result."""
    if not re.search(r"\d", sentence):
        for match in notation.NUMBER_IN_WORDS.finditer(sentence):
            # "One" is mostly a pronoun, and a hundred is more than is read here.
            is_whole = not re.search(r"(?i)hundred|thousand|llion|\bhalf", sentence)
            if is_whole and (
                match[0].lower() != "one" or re.search(r"(?i)(?:^|is )one$", sentence)
            ):
                sign = "-" * sentence[: match.start()].lower().endswith(("minus ", "negative "))
                yield Mention(*match.span(), f"{sign}{notation.number_in_words(match[0])}")
    is_symbolic = notation.has_variable(reference) or not re.search(r"\d", reference)
    for match in _FORMULA.finditer(sentence):
        text = match[0].rstrip(" ,.:(-/").lstrip(" ,:)")
        if not re.search(r"[\dπ∞]|\\(?:pi|infty)" + r"|[a-zA-Z]" * is_symbolic, text):
            continue
        start = match.start() + match[0].index(text)
        end = start + len(text)
        text = re.sub(r"(?<!\\)\\[()\[\]]", "", text).strip()
        if kinds.DATE.fullmatch(sentence[sentence.rfind(" ", 0, start - 1) + 1 : end]):
            text = text.rpartition(" ")[2]  # The year of "May 8, 1945".
        computed = bool(_RESULT.search(text))
        if computed and "=" not in reference and notation.count_parts(reference) == 1:
            first, *_, text = (side.strip() for side in _RESULT.split(text))
            # The result may come first, as in "42 = 17 + 25".
            if first.isdigit() and not is_symbolic and re.search(r"\d ?[-+*\u00d7] ?\d", text):
                text = first
        if text.count(")") > text.count("(") + text.count("["):
            text = text.removesuffix(")")
        if not is_symbolic:
            text = re.sub(r"(?<=\d)(?=[mgL]$)", " ", text)
        words = re.match(r"(?: [A-Za-z/]+(?:\^\d|[²³])?){0,4}", sentence[end:])
        following = words[0].split() if words else []
        while following and not (quantities.is_unit(" ".join(following)) and following != ["in"]):
            following.pop()
        if following:
            unit = " ".join(following)
            text, end = rf"{text} \text{{ {unit}}}", end + 1 + len(unit)
        if notation.bare(text):
            yield Mention(start, end, text, computed)
