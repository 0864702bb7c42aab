"""Finds the answer that a response states in plain words, where the prompt asks for no form.

It reads English. One sentence is chosen by its wording and its place, so a response gains nothing
by mentioning many answers.
"""

import re
from collections.abc import Iterator

from opd_jax.grading import choices, mentions, notation
from opd_jax.grading.claims import ANNOUNCED, CONCLUDES, Question, Sentence, words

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
_JSON_ANSWER = words(r'"(?:final[_ ])?answer" ?: ?(?:"([^"\n]*)"|([^,}\n]*))')
_NEGATIVE = words(r"(?:\bnegative|(?:^|(?<=is )|(?<== )|(?<=: ))minus) (?=\d)")
_STEP_NUMBER = re.compile(r"(?im)^[# ]*(?:step \d+[.:)]?|\d\d?[.)] (?=\S))")
_CHECKS = words(r"(?:(?:to|let's|let me|we can) )?(?:double-)?(?:check|verif|confirm|note\b)")
_EXPLAINS = words(
    r"here(?:'s| is| are) (?:how|why|(?:the|a|my) (?:step|breakdown|work|calculation|reason))"
    r"|explanation|(?:this|that)(?:'s| is) because"
    r"|to (?:find|get|see) (?:it|this|that|why)\b"
)
_CORRECTS = words(r"^(?:no|actually|oops|sorry|correction)[,:]|\bwait(?:,|$)|\b(?:a|my) mistake")
_COURTESY = words(
    r"(?:sure(?: thing)?|certainly|of course|ok(?:ay)?|hi|hello|(?:good|great) question"
    r"|thanks|thank you|(?:i )?hope (?:this|that|it) helps|happy to help)\W*"
)
# A base model goes on to set itself another question.
_NEXT_QUESTION = words(r"(?:question|q|problem|user|human)(?: \d+)?:")
# As in "It is 42. That is 3 more than 39.", where the question asks for no difference.
_COMPARES = r"\b(?:more|less|fewer|than|difference|times as|many times)\b"
_REMARK = words(
    r"(?:(?<=[.!] )(?:that|this)|, which)(?:'s| is) \S{0,3}\d\S{0,20} "
    r"(?:(?:\w+ )?(?:more|less|fewer) than|times) [^\s=]{0,20}\d[^\d=\n]{0,40}(?=\n|\Z)"
)
_OFFERS_HELP = words(r"\b(?:you|your|help|helps|anything else)\b")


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

    announced = [s for s in sentences if s.mentions and ANNOUNCED.search(s.text)]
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
    if concluding := [s for s in last if CONCLUDES.match(s.text)]:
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
