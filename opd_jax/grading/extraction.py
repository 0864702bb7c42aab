"""Finds the final answer in a response or a reference, in time linear in its length."""

import re
from typing import NamedTuple

from opd_jax.grading import boxes, notation, statements
from opd_jax.grading.attempt import Attempt

_ASKS_FOR_A_BOX = re.compile(
    r"(?:\bboxed|\\fbox)\{(?!\\phantom)|\\boxed(?![{\w])"
    r"|\bboxed (?:final )?answer|\bbox (?:the|your) (?:final )?answer"
    r"|\banswer (?:in|inside|within) a box\b",
    re.IGNORECASE,
)
# "Choose the right answer:" is no label.
_ASKS_FOR_A_LABEL = re.compile(
    r"(?:\b(?:Answer|ANSWER|Final answer)|[\"'`\u201c](?i:(?:final )?answer))[*}]{0,2} ?:"
)
_TURN = r"(?i:(?:^|(?<=[\n.?])) ?\*{0,2}(?:final )?answer:\**)"
_PROMPTS_HEADING = re.compile(r"(?m)^#### (?!.*(?i:answer|number))(?=[A-Z][a-z].*\n\s*\S)")
# Boxes this close together can be the parts of one answer.
_NEARBY_CHARACTERS = 80

# The start of a line or a sentence, and any markup there. The bounds keep a search linear.
_LEAD = r"(?:^|(?<=[.!?] ))(?:[ \t*_>$-]|\\[(\[]|\\[a-z]{1,12}\{){0,16}"
_ANSWER_LABEL = re.compile(
    rf"(?P<lead>{_LEAD}(?:#{{1,6}}[ *]{{0,4}})?(?:the |my )?(?:final )?)?\banswer[*}}]{{0,2}} ?:",
    re.IGNORECASE | re.MULTILINE,
)
_HASHES = re.compile(
    rf"(?P<lead>{_LEAD})?(?<!#)####(?!#)"
    r"(?P<title>[ *]{0,4}(?:the )?(?:final )?answer(?: is\b:?|[ *\r]{0,4}(?::|$)))?",
    re.IGNORECASE | re.MULTILINE,
)
# Markup or a line break may come between a label and its answer.
_LABELLED = re.compile(r"[\s*}]*(\$\$.+?\$\$|\\\[.+?\\\]|[^\n]*)", re.DOTALL)
_NEXT_SENTENCE = re.compile(r"(?<=[\d$}])\. (?=[A-Z][a-z]* [a-z])")
_HEADING = re.compile(r"(?:\d+(?:\.\d+)*[.):][ *]+|[^\w\s\\$]{1,2} )?[^\W\d_]{2,}(?![\w(^])")


class _Found(NamedTuple):
    # False for a label that may be mere prose or a heading. It yields to any other answer.
    certain: bool
    start: int
    end: int
    text: str


def final_answer(attempt: Attempt) -> str | None:
    """Returns the answer in the form that the prompt asks for, or in any if it asks for none."""
    text = attempt.conclusion
    if text is None:
        return None
    reference = reference_answer(attempt.answer)
    box = _boxed(text, notation.count_parts(notation.bare(reference)))
    if box and _ASKS_FOR_A_BOX.search(attempt.prompt):
        return box.text
    if not box and not asks_for_a_form(attempt.prompt):
        return statements.stated(text, attempt.prompt, reference, cut_off=attempt.truncated)
    if attempt.truncated:
        # A cut-off "Answer: 12" may have been on its way to 125.
        text = text.rpartition("\n")[0]
    labels = [label for label in (_ANSWER_LABEL, _HASHES) if label.search(attempt.prompt)]
    return _best(box, *(_labelled(label, text, cut_off=attempt.truncated) for label in labels))


def asks_for_a_form(prompt: str) -> bool:
    """Says whether it asks for a box or a label that `final_answer` reads."""
    # A prompt that ends in "Answer:" only hands over the turn, as each of its examples did.
    if re.search(rf"{_TURN}\Z", prompt.rstrip()):
        prompt = re.sub(_TURN, "", prompt)
    prompt = _PROMPTS_HEADING.sub("", prompt)
    return any(form.search(prompt) for form in (_ASKS_FOR_A_BOX, _ASKS_FOR_A_LABEL, _HASHES))


def reference_answer(reference: str) -> str:
    """Returns the answer that a worked solution marks; any other reference is its own answer."""
    return (
        _best(_found(reference, boxes.side_by_side(reference)), _labelled(_HASHES, reference))
        or _best(None, _labelled(_ANSWER_LABEL, reference))
        or reference.strip()
    )


def _best(box: _Found | None, *labels: _Found | None) -> str | None:
    found = [box] if box else []
    found += [label for label in labels if label and not (box and box.start < label.end < box.end)]
    return max(found).text if found else None


def _boxed(text: str, parts: int) -> _Found | None:
    """Returns the last box, with those before it if the reference has more `parts` than it."""
    run = boxes.side_by_side(text)
    if not run:
        return None
    if parts <= _count(run[-1:]):
        # Of "\\boxed{1} or \\boxed{2}", neither is the answer.
        is_hedge = len(run) > 1 and re.search(r"\bor\b", text[run[-2].end : run[-1].start])
        return _found(text, run[-2:] if is_hedge else run[-1:])
    missing = parts - _count(run)
    for box in boxes.last_first(text[: run[0].start]):
        if missing <= 0 or run[0].start - box.end > _NEARBY_CHARACTERS:
            break
        run.insert(0, box)
        missing -= _count([box])
    return _found(text, run)


def _count(run: list[boxes.Box]) -> int:
    limit = notation.MAX_ANSWER_CHARACTERS
    return sum(notation.count_parts(notation.bare(box.text[:limit])) for box in run)


def _found(text: str, run: list[boxes.Box]) -> _Found | None:
    """Returns the boxes as one answer, without any label inside them."""
    if not run:
        return None
    start, end, content = boxes.joined(text, run)
    if label := _HASHES.match(content) or _ANSWER_LABEL.match(content):
        content = boxes.without_stray_braces(content[label.end() :]).strip()
    return _Found(True, start, end, content) if content else None


def _labelled(label: re.Pattern[str], text: str, *, cut_off: bool = False) -> _Found | None:
    found = []
    last = len(text.rstrip())
    limit = last
    for match in reversed(list(label.finditer(text))):
        # Stopping at the next label keeps this linear.
        line, limit = _LABELLED.match(text, match.end(), limit), match.start()
        content = boxes.without_stray_braces(line[1]).strip("* \t\r") if line else ""
        if not line or not content:
            continue
        certain = match["lead"] is not None
        if label is _HASHES and certain and not match["title"] and _HEADING.match(content):
            # "#### Paris" looks like "#### Verification", but a heading has text under it.
            if cut_off or line.end() < last:
                continue
            certain = False
        found.append(_Found(certain, match.start(), match.end(), _NEXT_SENTENCE.split(content)[0]))
    return max(found, default=None)
