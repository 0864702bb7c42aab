"""Decides what one sentence claims to be the answer, unless it hedges, denies or lists."""

import dataclasses
import functools
import re
from typing import NamedTuple

from opd_jax.grading import notation
from opd_jax.grading.mentions import Kind, Mention


def words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


ANNOUNCED = words(
    r"\b(?:answer|correct [a-z]+|(?:right|best) (?:option|choice))(?: to [^:=]{1,80}?)?"
    r"(?: (?:is|are|would be|will be|must be|should be)\b:?| ?[:=])|^A:(?= ?[-$]?\d)"
)
CONCLUDES = words(r"(?:so|therefore|thus|hence|in conclusion|overall)\b")
_DOUBTS = words(
    r"\b(?:maybe|perhaps|possibly|probably|guess(?:es|ing)?|unsure|either|not (?:sure|certain)"
    r"|(?:might|may|could) (?:also |well )?be(?! [a-z]+ed\b)|no idea"
    r"|(?:don't|do not|can't|cannot) (?:know|think|believe|tell|say))\b|^(?:or|alternatively)\b"
    r"|^(?:\w+,? ){0,2}(?:that|this|it)(?:'s| is) (?:wrong|incorrect|not (?:right|correct))"
)
_NOT = r"(?:\bnot|n't|\bnever|\bcannot|\bneither|\bnor|\brather than|\binstead of)\b"
_CLAUSE_END = words(r"[,;:(] ?|\b(?:but|so|because|since|who|that|which)\b")
_DENIED_BEFORE = words(
    rf"(?:{_NOT}|\b(?:anything but|except|other than))"
    r"(?: be| equal(?: to)?| an?| the| option)? \W?$"
)
_DENIED_AFTER = words(r"\W{0,2}(?:is|are|was|would(?: be)?|can)(?: ?not|n't| wrong| incorrect)\b")
_UNEQUAL = words(r"≠|!=|\\neq?\b")
_BOUND = words(
    r"\b((?:more|less|fewer|greater) than|at (?:least|most)|between(?: \S+ and)?|over|under) \W?$"
)
_OPEN_ENDED = words(r",? (?:or\b|and an? (?:half|quarter|third)|to \W?\d)")
_JOINED = words(r"\W*(?:(?:or|and|to)\W*)?")
_CUE = words(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?|total of)|'s|:)"
    r"(?: (?:about|approximately|exactly|just|only|now))? \W?$"
)
# A reason runs to the end of the sentence, unless a result follows from it.
_REASON = words(r" (?:(?:because|since|after|if|when|given)\b|\()(?!.*(?:\bso |, .*=|\) .*\d))")
_WHOLE = words(r"\b(?:out of|of (?:the|his|her|their)) \W?$")
_AT_FIRST = words(r"\b(?:start|beg[ia]n|initial|original|at first|given|question|problem|ask)")
_AT_LAST = words(r"\b(?:left|now|still|total|in all|remain)")
_CALCULATION = words(r"\d ?[-+*x\u00d7\u00f7^] ?\d|\d / \d|\\times")
_CONTENT_WORD = re.compile(r"\b(?!(?:the|and|are|was|has|for|how|what|which)\b)[^\W\d_]{3,}")


class Sentence(NamedTuple):
    text: str
    mentions: list[Mention]

    @property
    def frame(self) -> str:
        """The words around the mentions."""
        text = self.text
        for mention in reversed(self.mentions):
            text = text[: mention.start] + text[mention.end :]
        return " ".join(re.findall(r"\w+", text.casefold()))

    @property
    def is_alone(self) -> bool:
        """Whether it is an answer and nothing else."""
        is_one = len({m.text for m in self.mentions}) == 1
        return is_one and not self.mentions[0].computed and not self.frame

    def is_cued(self, mention: Mention) -> bool:
        """Says whether it follows "is", an equals sign or the like."""
        return mention.computed or _CUE.search(self.text[: mention.start]) is not None


@dataclasses.dataclass(frozen=True)
class Question:
    """The prompt, in lower case. Its own words are no hedge, and its numbers seldom the answer."""

    text: str
    kind: Kind

    @functools.cached_property
    def _compact(self) -> str:
        return _compact(self.text)

    def read(self, sentence: str) -> Sentence:
        return Sentence(sentence, list(self.kind.find(sentence)))

    def is_echoed(self, sentence: Sentence) -> bool:
        is_copied = sentence.text.count(" ") > 1 and sentence.text.casefold() in self.text
        # Options are in the prompt too, and so are "yes" and "no".
        return is_copied and (self.kind.is_worked or not sentence.is_alone)

    def is_doubted(self, sentence: Sentence) -> bool:
        doubts = [doubt.casefold() for doubt in _DOUBTS.findall(sentence.text)]
        return sentence.text.endswith("?") or any(d == "or" or d not in self.text for d in doubts)

    def is_worked_out_in(self, sentence: Sentence) -> bool:
        """Says whether it has all of the question's numbers, and a result."""
        asked, said = (set(re.findall(r"\d+", text)) for text in (self.text, sentence.text))
        return len(asked) > 1 and asked < said

    def shared_words(self, sentence: Sentence) -> int:
        return len(_content(sentence.frame) & _content(self.text))

    def claim(self, sentence: Sentence) -> str | None:
        found = sentence.mentions
        if announced := list(ANNOUNCED.finditer(sentence.text)):
            found = [m for m in found if m.end > announced[-1].end()] or found
        found = [mention for mention in found if not self._is_denied(sentence.text, mention)]
        if not found:
            return None
        if self.kind.parts > 1:
            cued = [i for i, m in enumerate(found) if _CUE.search(sentence.text[: m.start])]
            listed = found[cued[-1] :] if cued else self.new(found) or found
            return ", ".join(dict.fromkeys(mention.text for mention in listed))
        chosen = self._main(sentence, found)
        if chosen is None or self._is_one_of_several(sentence.text, chosen, found):
            return None
        # "17 + 25" is the question over again, although it equals the answer.
        is_sum = self.kind.is_number and _CALCULATION.search(chosen.text)
        return None if is_sum and self._is_given(chosen) else chosen.text

    def _main(self, sentence: Sentence, found: list[Mention]) -> Mention | None:
        reason = _REASON.search(sentence.text, found[0].end)
        main = [m for m in found if not reason or m.start < reason.start()]
        if not self.new(main) and not any(map(sentence.is_cued, main)):
            main = found
        new = self.new(main)
        if cued := [m for m in new or main if sentence.is_cued(m)]:
            return cued[-1]
        # In "42 of his 60 pencils", the second number is the whole.
        if new := [m for m in new if not _WHOLE.search(sentence.text[: m.start])] or new:
            return new[-1] if len({m.text for m in new}) == 1 else None
        return main[0] if len(main) == 1 and self._answers(sentence, main[0]) else None

    def new(self, found: list[Mention]) -> list[Mention]:
        """Leaves out the values that only repeat the question."""
        return [m for m in found if m.computed or not self.kind.is_worked or not self._is_given(m)]

    def _is_given(self, mention: Mention) -> bool:
        return _value(mention).search(self._compact) is not None

    def _answers(self, sentence: Sentence, given: Mention) -> bool:
        """Says whether a number of the question's is offered as the answer, and not repeated."""
        if sentence.is_alone or CONCLUDES.match(sentence.text) or _AT_LAST.search(sentence.text):
            return True
        parts = re.split(r"(?<=[.?!\n])\s", self.text)
        asking = _content(" ".join(part for part in parts if "?" in part))
        giving = _content(" ".join(part for part in parts if _value(given).search(_compact(part))))
        return bool(_content(sentence.text) & asking - giving) and not _AT_FIRST.search(
            sentence.text
        )

    def _is_denied(self, sentence: str, mention: Mention) -> bool:
        before, after = sentence[: mention.start], sentence[mention.end :]
        if _DENIED_BEFORE.search(before) or _UNEQUAL.search(sentence, mention.start, mention.end):
            return self.kind.is_number or not _UNEQUAL.search(mention.text)
        if (bound := _BOUND.search(before)) and self.kind.is_worked and not mention.computed:
            return bound[1].casefold() not in self.text
        # Where the question is about what is not so, its answer says "not" too.
        if re.search(_NOT, self.text):
            return False
        return bool(_DENIED_AFTER.match(after) or re.search(_NOT, _CLAUSE_END.split(before)[-1]))

    def _is_one_of_several(self, sentence: str, chosen: Mention, found: list[Mention]) -> bool:
        if _OPEN_ENDED.match(sentence, chosen.end):
            return True
        if chosen.computed:
            return False
        for other in found:
            between = sentence[min(chosen.end, other.end) : max(chosen.start, other.start)]
            is_aside = other.text.startswith("(") and self.kind.is_number
            if other.text != chosen.text and not is_aside and _JOINED.fullmatch(between):
                return True
        return re.search(r"\bor (?:else |it is |it's )?\W?$", sentence[: chosen.start]) is not None


def _content(text: str) -> set[str]:
    return set(_CONTENT_WORD.findall(text.casefold()))


def _compact(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3})", "", notation.bare(text)).casefold()


def _value(mention: Mention) -> re.Pattern[str]:
    """Returns a pattern for the mention without its unit, however it is spaced."""
    value = _compact(mention.text.partition(r" \text")[0]).replace(" ", "")
    return re.compile(rf"(?<![\d.]){' ?'.join(map(re.escape, value))}(?!\.?\d)")
