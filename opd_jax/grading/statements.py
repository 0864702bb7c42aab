"""Finds the answer that a response states in plain words, where the prompt asks for no form.

It reads English. One sentence is chosen by its wording and its place, so a response gains nothing
by mentioning many answers. That sentence claims nothing if it hedges, denies or lists.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from opd_jax.grading import choices, mentions, notation
from opd_jax.grading.mentions import Kind, Mention

_words = functools.partial(re.compile, flags=re.IGNORECASE)

# These keep the time short for a response that loops. It is spent outside the time limit.
_CHARACTERS_READ = 4000
_LONGEST_SENTENCE = 600
_SENTENCES_BEFORE = 5

_SENTENCE = re.compile(
    rf"(?:{mentions.DELIMITED}|(?::|\bis) *\n\s*+|\b[ap]\.m\.|\b(?:Mrs?|Ms|Dr|St|Rs|vs)\. "
    r"|[.!?](?!\s|$)|[^\n.!?。])+[.!?。]*",
    re.DOTALL,
)
_MARKUP = re.compile(
    r"\*\*|__|`|<<[^<>]*>>|</?[a-z_]+>|[\u2600-\u27bf\U0001f300-\U0001faff]"
    r"|(?m:^[ \t]*(?:[-*•>]|#{1,3}) +(?=\S))"
)
_JSON_ANSWER = _words(r'"(?:final[_ ])?answer" ?: ?(?:"([^"\n]*)"|([^,}\n]*))')
_NEGATIVE = _words(r"(?:\bnegative|(?:^|(?<=is )|(?<== )|(?<=: ))minus) (?=\d)")
_STEP_NUMBER = re.compile(r"(?im)^[# ]*(?:step \d+[.:)]?|\d\d?[.)] (?=\S))")
_CHECKS = _words(r"(?:(?:to|let's|let me|we can) )?(?:double-)?(?:check|verif|confirm|note\b)")
_EXPLAINS = _words(
    r"here(?:'s| is| are) (?:how|why|(?:the|a|my) (?:step|breakdown|work|calculation|reason))"
    r"|explanation|(?:this|that)(?:'s| is) because"
    r"|to (?:find|get|see) (?:it|this|that|why)\b"
)
_CORRECTS = _words(r"^(?:no|actually|oops|sorry|correction)[,:]|\bwait(?:,|$)|\b(?:a|my) mistake")
_COURTESY = _words(
    r"(?:sure(?: thing)?|certainly|of course|ok(?:ay)?|hi|hello|(?:good|great) question"
    r"|thanks|thank you|(?:i )?hope (?:this|that|it) helps|happy to help)\W*"
)
# A base model goes on to set itself another question.
_NEXT_QUESTION = _words(r"(?:question|q|problem|user|human)(?: \d+)?:")
# As in "It is 42. That is 3 more than 39.", where the question asks for no difference.
_COMPARES = r"\b(?:more|less|fewer|than|difference|times as|many times)\b"
_REMARK = _words(
    r"(?:(?<=[.!] )(?:that|this)|, which)(?:'s| is) \S{0,3}\d\S{0,20} "
    r"(?:(?:\w+ )?(?:more|less|fewer) than|times) [^\s=]{0,20}\d[^\d=\n]{0,40}(?=\n|\Z)"
)
_OFFERS_HELP = _words(r"\b(?:you|your|help|helps|anything else)\b")

_ANNOUNCED = _words(
    r"\b(?:answer|correct [a-z]+|(?:right|best) (?:option|choice))(?: to [^:=]{1,80}?)?"
    r"(?: (?:is|are|would be|will be|must be|should be)\b:?| ?[:=])|^A:(?= ?[-$]?\d)"
)
_CONCLUDES = _words(r"(?:so|therefore|thus|hence|in conclusion|overall)\b")
_DOUBTS = _words(
    r"\b(?:maybe|perhaps|possibly|probably|guess(?:es|ing)?|unsure|either|not (?:sure|certain)"
    r"|(?:might|may|could) (?:also |well )?be(?! [a-z]+ed\b)|no idea"
    r"|(?:don't|do not|can't|cannot) (?:know|think|believe|tell|say))\b|^(?:or|alternatively)\b"
    r"|^(?:\w+,? ){0,2}(?:that|this|it)(?:'s| is) (?:wrong|incorrect|not (?:right|correct))"
)
_NOT = r"(?:\bnot|n't|\bnever|\bcannot|\bneither|\bnor|\brather than|\binstead of)\b"
_CLAUSE_END = _words(r"[,;:(] ?|\b(?:but|so|because|since|who|that|which)\b")
_DENIED_BEFORE = _words(
    rf"(?:{_NOT}|\b(?:anything but|except|other than))"
    r"(?: be| equal(?: to)?| an?| the| option)? \W?$"
)
_DENIED_AFTER = _words(r"\W{0,2}(?:is|are|was|would(?: be)?|can)(?: ?not|n't| wrong| incorrect)\b")
_UNEQUAL = _words(r"≠|!=|\\neq?\b")
_BOUND = _words(
    r"\b((?:more|less|fewer|greater) than|at (?:least|most)|between(?: \S+ and)?|over|under) \W?$"
)
_OPEN_ENDED = _words(r",? (?:or\b|and an? (?:half|quarter|third)|to \W?\d)")
_JOINED = _words(r"\W*(?:(?:or|and|to)\W*)?")
_CUE = _words(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?|total of)|'s|:)"
    r"(?: (?:about|approximately|exactly|just|only|now))? \W?$"
)
# A reason runs to the end of the sentence, unless a result follows from it.
_REASON = _words(r" (?:(?:because|since|after|if|when|given)\b|\()(?!.*(?:\bso |, .*=|\) .*\d))")
_WHOLE = _words(r"\b(?:out of|of (?:the|his|her|their)) \W?$")
_AT_FIRST = _words(r"\b(?:start|beg[ia]n|initial|original|at first|given|question|problem|ask)")
_AT_LAST = _words(r"\b(?:left|now|still|total|in all|remain)")
_CALCULATION = _words(r"\d ?[-+*x\u00d7\u00f7^] ?\d|\d / \d|\\times")
_CONTENT_WORD = re.compile(r"\b(?!(?:the|and|are|was|has|for|how|what|which)\b)[^\W\d_]{3,}")


class Sentence(NamedTuple):
    text: str
    mentions: list[Mention]

    @property
    def frame(self) -> str:
        """Returns the words around the mentions."""
        text = self.text
        for mention in reversed(self.mentions):
            text = text[: mention.start] + text[mention.end :]
        return " ".join(re.findall(r"\w+", text.casefold()))

    @property
    def is_alone(self) -> bool:
        """Tells whether it is an answer and nothing else."""
        is_one = len({m.text for m in self.mentions}) == 1
        return is_one and not self.mentions[0].computed and not self.frame

    def is_cued(self, mention: Mention) -> bool:
        """Says whether it follows "is", an equals sign or the like."""
        return mention.computed or _CUE.search(self.text[: mention.start]) is not None


@dataclasses.dataclass(frozen=True)
class Question:
    """Reads sentences in the light of the prompt, whose `text` is in lower case.

    The prompt's own words are no hedge, and its numbers are seldom the answer.
    """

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
        if announced := list(_ANNOUNCED.finditer(sentence.text)):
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
        if sentence.is_alone or _CONCLUDES.match(sentence.text) or _AT_LAST.search(sentence.text):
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


def stated(conclusion: str, prompt: str, reference: str, *, cut_off: bool) -> str | None:
    """Returns the answer that the response commits to, of the same kind as the reference."""
    options = choices.options_of(prompt)
    kind = mentions.kind_of(notation.bare(reference), options)
    question = Question(_plain(prompt).casefold(), kind)
    if cut_off:
        # "The answer is 12." may have been on its way to 12.5.
        conclusion = conclusion[: max(map(conclusion.rfind, ("\n", ". ", "! "))) + 1]
    elif kind.is_choice and (letter := _whole_option(conclusion, options)):
        return letter
    elif _is_all_of(conclusion, reference):
        return conclusion.strip()
    if not re.search(_COMPARES, question.text):
        conclusion = _REMARK.sub("", conclusion)
    sentences: list[Sentence] = []
    for sentence in map(question.read, _sentences(conclusion, options)):
        answers = (question.new(s.mentions) for s in sentences[-_SENTENCES_BEFORE:])
        if _NEXT_QUESTION.match(sentence.text) and any(answers):
            break
        if not question.is_echoed(sentence) and not _is_courtesy(sentence, question):
            sentences.append(sentence)
    # What comes before a correction is taken back. An opening "No, ..." corrects nothing.
    corrected = max((i for i, s in enumerate(sentences) if _CORRECTS.search(s.text)), default=0)
    if kind.is_worked or any(s.mentions for s in sentences[corrected:]):
        sentences = sentences[corrected:]

    announced = [s for s in sentences if s.mentions and _ANNOUNCED.search(s.text)]
    # The last sentence before the cap is only how far the response had come.
    chosen = announced[-1] if announced else None if cut_off else _implied(sentences, question)
    if chosen is None:
        return None
    place = max(i for i, sentence in enumerate(sentences) if sentence is chosen)
    if any(map(question.is_doubted, sentences[place:])):
        return None
    neighbours = sentences[max(place - 1, 0) : place + 2]
    return None if any(_are_guesses(chosen, s) for s in neighbours) else question.claim(chosen)


def _is_all_of(text: str, reference: str) -> bool:
    """Says whether the text is the reference, which may be code, several sentences or "maybe"."""
    answer = notation.bare(text[: notation.MAX_ANSWER_CHARACTERS + 1]).casefold()
    return answer == notation.bare(reference).casefold() != ""


def _whole_option(text: str, options: choices.Options) -> str | None:
    """Returns the letter of an option that is all of the text. Its own words are no hedge."""
    answer = notation.bare(text[: notation.MAX_ANSWER_CHARACTERS])
    letter, rest = choices.pick(answer) or ("", answer)
    if not rest or len(text) > notation.MAX_ANSWER_CHARACTERS:
        return None
    return letter if letter == choices.named(rest, options) else choices.named(answer, options)


def _plain(text: str) -> str:
    text = _MARKUP.sub("", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return notation.unwrapped(text.replace("\N{MINUS SIGN}", "-"))


def _sentences(text: str, options: choices.Options) -> Iterator[str]:
    if len(text) > 2 * _CHARACTERS_READ:
        top, bottom = text[:_CHARACTERS_READ], text[-_CHARACTERS_READ:]
        text = top.rpartition(" ")[0] + "\n" + bottom.partition(" ")[2]
    text = _JSON_ANSWER.sub(r"\nAnswer: \1\2\n", _plain(text))
    text = _NEGATIVE.sub("-", text)
    if re.search(r"(?im)^[# ]*(?:step \d|2[.)] \S)", text):
        text = _STEP_NUMBER.sub("", text)
    text = re.sub(r"####(?=[^\n]*\s*\Z| ?[-$]?\d+ *\n)", "Answer:", text)
    # The full stop in "B. zinc" or "Jan. 2" ends no sentence.
    for option in filter(None, options.values()):
        text = re.sub(rf"\b([A-Z])\. (?=(?i:{re.escape(option)}))", r"\1) ", text)
    text = re.sub(r"\b(Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\. (?=\d)", r"\1 ", text)
    for sentence in _SENTENCE.findall(text):
        if sentence := " ".join(sentence.split()).rstrip(".!。"):
            # One that runs on and on commits to nothing, as a question does not.
            yield sentence if len(sentence) <= _LONGEST_SENTENCE else "?"


def _is_courtesy(sentence: Sentence, question: Question) -> bool:
    is_offer = question.is_doubted(sentence) and _OFFERS_HELP.search(sentence.text)
    return bool(is_offer or _COURTESY.fullmatch(sentence.text))


def _implied(sentences: list[Sentence], question: Question) -> Sentence | None:
    """Returns the sentence that holds the answer, of a response that announces none."""
    checks = [i for i, sentence in enumerate(sentences) if i and _CHECKS.match(sentence.text)]
    found = [s for s in sentences if s.mentions]
    if not found:
        return None
    working = [s for s in sentences[: checks[-1] if checks else None] if s.mentions] or found
    # Working leads up to its result, and only a check comes after that.
    last = found[len(working) - 1 :] if question.kind.is_worked else found
    if concluding := [s for s in last if _CONCLUDES.match(s.text)]:
        return concluding[-1]
    alone = [s for s in found if s.is_alone]
    if not question.kind.is_worked and any(_are_guesses(alone[0], s) for s in alone):
        return None
    first, *rest = sentences
    if first.mentions and (first.is_alone or (rest and _EXPLAINS.match(rest[0].text))):
        return first
    if rest and rest[0].text.startswith("First") and question.is_worked_out_in(first):
        return first
    if question.kind.is_worked:
        return working[-1]
    return alone[-1] if alone else _most_to_the_point(found, question)


def _are_guesses(first: Sentence, second: Sentence) -> bool:
    """Says whether two sentences are the same but for their answers, and show no working."""
    if first.frame != second.frame or any(m.computed for m in first.mentions + second.mentions):
        return False
    ours, theirs = ({m.text.casefold() for m in s.mentions} for s in (first, second))
    return len(ours) == len(theirs) == 1 and ours != theirs


def _most_to_the_point(sentences: list[Sentence], question: Question) -> Sentence | None:
    """Returns the one claim that has most of the question's words. Others give background."""
    claims = [(s, claim.casefold()) for s in sentences if (claim := question.claim(s))]
    if not claims:
        return None
    # "Yes, it is." and "B, as it conducts."
    first = sentences[0]
    if claims[0][0] is first and first.mentions[0].start == 0 and re.match(r"\w+[,:]", first.text):
        return first
    most = max(question.shared_words(s) for s, _ in claims)
    best = {claim: s for s, claim in claims if question.shared_words(s) == most}
    return best.popitem()[1] if len(best) == 1 else None


def _content(text: str) -> set[str]:
    return set(_CONTENT_WORD.findall(text.casefold()))


def _compact(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3})", "", notation.bare(text)).casefold()


def _value(mention: Mention) -> re.Pattern[str]:
    """Returns a pattern for the mention without its unit, however it is spaced."""
    value = _compact(mention.text.partition(r" \text")[0]).replace(" ", "")
    return re.compile(rf"(?<![\d.]){' ?'.join(map(re.escape, value))}(?!\.?\d)")
