"""Each token that the student writes and the teacher all but forbids is traced to its cause."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opd_jax.doctoring import static, thresholds
from opd_jax.doctoring.case import Case, Specimen, token_text
from opd_jax.doctoring.findings import Finding, listing, masking
from opd_jax.text import vocabulary

_TAG = r"</?\|?[A-Za-z_][\w-]{0,30}\|?>|\[/?[A-Z_]{2,30}\]"
_CONTEXT_TOKENS, _EXAMPLES, _LISTED = 12, 3, 5


class _Hit(NamedTuple):
    response: Specimen
    position: int

    @property
    def token(self) -> int:
        return self.response.ids[self.position]

    def score(self, name: str) -> Any:
        return self.response.scores[name][self.position].item()


def check(case: Case, responses: Sequence[Specimen], may_mask: bool) -> Iterator[Finding]:
    """Without `may_mask` the models disagree everywhere, and no single token is to blame."""
    stops: list[_Hit] = []
    plain: list[_Hit] = []
    by_marker: dict[str, list[_Hit]] = collections.defaultdict(list)
    pattern = _marker_pattern(case)
    for response in responses:
        is_hit_T = response.scores["is_trained"] & (
            response.scores["gap"] > thresholds.FORBIDDEN_GAP
        )
        markers = _markers(case, response, pattern) if is_hit_T.any() else {}
        for position in np.flatnonzero(is_hit_T).tolist():
            hit = _Hit(response, position)
            if position == len(response.ids) - 1 and not response.truncated:
                stops.append(hit)
            else:
                (by_marker[markers[position]] if position in markers else plain).append(hit)

    count, found = len(responses), []
    if may_mask:
        openings = [hit for hit in plain if hit.position == 0]
        found = [
            *_stops(case, stops, count),
            *_split_markers(case, by_marker, count),
            *_openings(case, openings, count),
        ]
        if any(finding.kind == "opening" for finding in found):
            plain = [hit for hit in plain if hit.position]
    yield from found
    yield from _tokens(case, responses, plain, may_mask)


def _marker_pattern(case: Case) -> re.Pattern[str]:
    """Returns text that either tokenizer has added as a token, and whatever looks like a tag."""
    added = {t for m in (case.student, case.teacher) for t in m.chat.tokenizer.get_added_vocab()}
    texts = sorted((text for text in added if text.strip()), key=lambda text: (-len(text), text))
    return re.compile("|".join([*map(re.escape, texts), _TAG]))


def _markers(case: Case, response: Specimen, pattern: re.Pattern[str]) -> dict[int, str]:
    """Returns, by position, the marker that the token is a part of."""
    pieces = vocabulary.pieces(case.tokens, response.ids)
    owners = np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])
    matches = pattern.finditer("".join(pieces))
    return {int(owner): match[0] for match in matches for owner in owners[slice(*match.span())]}


def _count_responses(hits: Iterable[_Hit]) -> int:
    return len({hit.response for hit in hits})


def _favourite(case: Case, hits: Sequence[_Hit]) -> str:
    ((token, _),) = collections.Counter(hit.score("favourite") for hit in hits).most_common(1)
    return token_text(case.teacher_tokens, token)


def _evidence(case: Case, hits: Sequence[_Hit], count: int) -> dict[str, Any]:
    return {
        "responses": _count_responses(hits),
        "of": count,
        "teacher_logprob": float(np.median([hit.score("teacher_logprobs") for hit in hits])),
        "teacher_prefers": _favourite(case, hits),
        "examples": [
            {
                "after": case.student.chat.decode(
                    hit.response.ids[: hit.position][-_CONTEXT_TOKENS:]
                ),
                "token": token_text(case.tokens, hit.token),
                "student_logprob": hit.score("student_logprobs"),
                "teacher_logprob": hit.score("teacher_logprobs"),
            }
            for hit in hits[:_EXAMPLES]
        ],
    }


def _facts(evidence: dict[str, Any]) -> str:
    return (
        f"in {evidence['responses']} of {evidence['of']} responses (median log-probability "
        f"{evidence['teacher_logprob']:.1f}; it most often prefers {evidence['teacher_prefers']!r})"
    )


def _stops(case: Case, hits: Sequence[_Hit], count: int) -> Iterator[Finding]:
    """Merging helps only where the teacher would stop too, with another token."""
    early = [hit for hit in hits if hit.score("stop_gap") > thresholds.FORBIDDEN_GAP]
    spelled = [hit for hit in hits if hit.score("stop_gap") <= thresholds.FORBIDDEN_GAP]
    is_merged = case.task.pair.tables.merged_stops_E is not None
    needs_merging = not is_merged and thresholds.recurs(len(spelled), count)
    if needs_merging:
        evidence = _evidence(case, spelled, count)
        used = listing(dict.fromkeys(token_text(case.tokens, hit.token) for hit in spelled))
        message = (
            f"The teacher all but forbids the student's stop token {used} {_facts(evidence)}, "
            "though another stop token would do there. The loss punishes the student for ending. "
            "Merged, the stop tokens are one event, and the student learns only when to stop."
        )
        yield Finding("stop_tokens", "warning", message, {"mask.stop": "merge"}, evidence)
    if thresholds.recurs(len(early), count):
        evidence = _evidence(case, early, count)
        message = (
            f"The teacher all but forbids stopping, with any token, where the student stops "
            f"{_facts(evidence)}. Responses will grow longer. Unless that is the lesson, "
            "mask.stop=mask takes the loss off that position."
        )
        ours, theirs = static.stop_texts(case)
        if is_merged or needs_merging or not set(ours) & set(theirs):
            yield Finding("early_stop", "info", message, {}, evidence)
        else:
            yield Finding("early_stop", "warning", message, {"mask.stop": "mask"}, evidence)


def _split_markers(case: Case, by_marker: dict[str, list[_Hit]], count: int) -> Iterator[Finding]:
    markers = [
        m for m, hits in by_marker.items() if thresholds.recurs(_count_responses(hits), count)
    ]
    if not markers:
        return
    evidence = _evidence(case, [hit for marker in markers for hit in by_marker[marker]], count)
    message = (
        f"The teacher all but forbids the marker {listing(markers)}, as the student spells it, "
        f"{_facts(evidence)}. That is a matter of format, and such large gaps outweigh the "
        "content's. Mask it."
    )
    fix = masking(case.settings.mask, markers)
    yield Finding("split_marker", "warning", message, fix, {"markers": markers} | evidence)


def _openings(case: Case, hits: Sequence[_Hit], count: int) -> Iterator[Finding]:
    if len(hits) <= thresholds.MOST * count or not thresholds.recurs(len(hits), count):
        return
    evidence = _evidence(case, hits, count)
    message = (
        f"The teacher all but forbids the student's first token {_facts(evidence)}. It expects "
        "another kind of response, and scores the rest after a start that it would never write. "
    )
    fix: dict[str, Any] = {}
    if evidence["teacher_prefers"].startswith("<think") and static.can_stop_thinking(case.teacher):
        advice = "Turn its thinking off, or ask the student to think in data.template."
        fix["teacher.template_kwargs.enable_thinking"] = False
    else:
        advice = "Compare the two templates, or ask for the teacher's format in data.template."
    yield Finding("opening", "warning", message + advice, fix, evidence)


def _tokens(
    case: Case, responses: Sequence[Specimen], hits: Sequence[_Hit], may_mask: bool
) -> Iterator[Finding]:
    """A mask hides every use of a token, so it is offered only where most uses are forbidden.

    It is never offered for words and numbers: a wrong answer is forbidden too, and is the lesson.
    """
    if not hits:
        return
    by_token: dict[int, list[_Hit]] = collections.defaultdict(list)
    for hit in hits:
        by_token[hit.token].append(hit)
    # Right after a forbidden token, the teacher is surprised by whatever comes.
    followers = {_Hit(hit.response, hit.position + 1) for hit in hits}
    uses = collections.Counter(
        token for r in responses for token in np.array(r.ids)[r.scores["is_trained"]].tolist()
    )
    ranked = sorted(by_token, key=lambda token: -_count_responses(by_token[token]))
    habits = [
        token
        for token in ranked
        if may_mask
        and not any(map(str.isalnum, (case.tokens[token] or b"").decode(errors="ignore")))
        and thresholds.recurs(_count_responses(set(by_token[token]) - followers), len(responses))
        and len(by_token[token]) > thresholds.MOST * uses[token]
    ]
    shown = (habits or ranked)[:_LISTED]
    texts = [token_text(case.tokens, token) for token in shown]
    own = [hit for token in shown for hit in by_token[token]] if habits else hits
    evidence = _evidence(case, own, len(responses))
    evidence["tokens"] = [
        {"token": text, "forbidden": len(by_token[token]), "uses": uses[token]}
        for token, text in zip(shown, texts, strict=True)
    ]
    if not habits:
        message = (
            f"Apart from stop tokens and markers, the teacher all but forbids {len(hits):,} of "
            f"{uses.total():,} tokens, such as {listing(texts)}. That is disagreement about the "
            "content, which no mask should hide."
        )
        yield Finding("forbidden_tokens", "info", message, {}, evidence)
        return
    message = (
        f"The teacher all but forbids most uses of {listing(texts)}, {_facts(evidence)}. If that "
        "is spelling or format, mask it. If it is a habit that the student should lose, leave it."
    )
    mask = case.settings.mask
    # A part of a character has no text to name it by.
    names = [t if t.encode() == case.tokens[i] else i for i, t in zip(shown, texts, strict=True)]
    fix = masking(mask, texts) if mask.first_only else {"mask.tokens": [*mask.tokens, *names]}
    yield Finding("forbidden_tokens", "warning", message, fix, evidence)
