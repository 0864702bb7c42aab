"""Decides how two models' tokens correspond, and tells the user what follows from it."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.text import masks, translation, vocabulary
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.vocabulary import NO_TOKEN, Speller

_log = logging.getLogger(__name__)

_STOP_OUTCOMES = {
    "keep": "The loss moves the student to the teacher's stop token. mask.stop=merge would let it "
    "keep its own, and learn only when to stop.",
    "mask": "With mask.stop=mask, the position where the student stops gets no loss.",
    "merge": "They are merged into one event, so the student learns when to stop.",
}


@dataclasses.dataclass(frozen=True)
class Side:
    tokenizer: Any
    tokens: vocabulary.Vocabulary
    stop_ids: Sequence[int]

    def listing(self, ids: Sequence[int]) -> str:
        shown = ", ".join(vocabulary.show(self.tokens, i) for i in ids[:6])
        return f"{shown} and {len(ids) - 6} more" if len(ids) > 6 else shown or "none"


class Match(NamedTuple):
    # A response ends at either model's stop tokens, since the student learns the teacher's.
    stop_ids: list[int]
    tables: masks.TokenTables
    # Set if responses have to pass through the host to reach the teacher's tokens.
    aligner: ByteAligner | None


class _Overlap:
    """Sets one side's tokens against the other's by their text."""

    def __init__(self, own: Side, other: Side) -> None:
        self.ids = vocabulary.counterparts(own.tokens, other.tokens)
        self.lacking = [i for i, found in enumerate(self.ids) if own.tokens[i] and found < 0]
        self.lacks_only_added = set(self.lacking) <= set(own.tokenizer.get_added_vocab().values())
        # A generation config can name an id that is no token.
        self.own_stops = [i for i in own.stop_ids if 0 <= i < len(self.ids) and own.tokens[i]]
        self.shared_stops = [self.ids[i] for i in self.own_stops if self.ids[i] != NO_TOKEN]


def match(student: Side, teacher: Side, method: str, mask: schema.Mask) -> Match:
    """Matches two models' tokens by `method`, which is the setting `vocabulary.match`."""
    if method == "ids" or (method != "bytes" and student.tokens == teacher.tokens):
        vocabulary.require_same(student.tokens, teacher.tokens)
        stop_ids = list(dict.fromkeys([*student.stop_ids, *teacher.stop_ids]))
        if set(student.stop_ids) != set(teacher.stop_ids):
            mask = _where_stops_differ(mask)
            _tell_of_stops(student, teacher, _STOP_OUTCOMES[mask.stop], mask.stop != "merge")
        return Match(stop_ids, masks.build_tables(student.tokens, stop_ids, mask), None)

    ours, theirs = _Overlap(student, teacher), _Overlap(teacher, student)
    same_base = ours.lacks_only_added and theirs.lacks_only_added
    if method == "text" and not same_base:
        raise UserError(
            "vocabulary.match=text is for vocabularies that differ in added tokens only, but these "
            "are different tokenizers. Set vocabulary.match=auto."
        )
    stop_ids, merged_stops = _settle_stops(student, teacher, ours, theirs, mask)
    tables = translation.build(ours.ids, teacher.tokens, merged_stops)
    spell_as_teacher, aligner = Speller(teacher.tokenizer, teacher.tokens), None
    if same_base and method != "bytes":
        tables = translation.with_spelling(tables, student.tokens, spell_as_teacher)
        _tell_of_added_tokens(student, teacher, ours, theirs)
    else:
        aligner = ByteAligner(
            student.tokens,
            tables.teacher_id_V.tolist(),
            stop_ids,
            Speller(student.tokenizer, student.tokens),
            spell_as_teacher,
        )
        _log.info(
            "Responses are aligned by bytes: the teacher reads them in its own tokens. It has %d "
            "of the student's %d. Watch the alignment/* metrics.",
            sum(found != NO_TOKEN for found in ours.ids),
            sum(token is not None for token in student.tokens),
        )
    return Match(stop_ids, masks.build_tables(student.tokens, stop_ids, mask, tables), aligner)


def _where_stops_differ(mask: schema.Mask) -> schema.Mask:
    return dataclasses.replace(mask, stop="merge") if mask.stop == "auto" else mask


def _settle_stops(
    student: Side, teacher: Side, ours: _Overlap, theirs: _Overlap, mask: schema.Mask
) -> tuple[list[int], tuple[list[int], list[int]] | None]:
    """Returns the student's stop ids, and both models' if they are merged."""
    stop_ids = list(dict.fromkeys(ours.own_stops + theirs.shared_stops))
    teacher_stop_ids = list(dict.fromkeys(theirs.own_stops + ours.shared_stops))
    # A stop token that one model lacks would otherwise drop out of the comparison.
    unshared = any(len(side.shared_stops) < len(side.own_stops) for side in (ours, theirs))
    differ = unshared or set(ours.own_stops) != set(theirs.shared_stops)
    mask = _where_stops_differ(mask) if differ else mask
    merges = bool((unshared or mask.stop == "merge") and stop_ids and teacher_stop_ids)
    if unshared and not merges:
        _tell_of_stops(student, teacher, "The student cannot learn when to stop.", warn=True)
    elif differ:
        outcome = "merge" if merges and mask.stop == "keep" else mask.stop
        _tell_of_stops(student, teacher, _STOP_OUTCOMES[outcome], warn=outcome != "merge")
    return stop_ids, (stop_ids, teacher_stop_ids) if merges else None


def _tell_of_stops(student: Side, teacher: Side, outcome: str, warn: bool) -> None:
    _log.log(
        logging.WARNING if warn else logging.INFO,
        "The student stops with %s and the teacher with %s. A response ends at any of these that "
        "the student has, and so does the export. %s",
        student.listing(student.stop_ids),
        teacher.listing(teacher.stop_ids),
        outcome,
    )


def _tell_of_added_tokens(student: Side, teacher: Side, ours: _Overlap, theirs: _Overlap) -> None:
    _log.info(
        "Tokens are matched by their text. These are left out of the comparison: the student's %s; "
        "the teacher's %s.",
        student.listing(ours.lacking),
        teacher.listing(theirs.lacking),
    )
    for role, side, overlap in (("student", student, ours), ("teacher", teacher, theirs)):
        if any(side.tokens[i] == b"</think>" for i in overlap.lacking):
            _log.warning(
                "Only the %s has <think> and </think> as single tokens, so the models will seem to "
                "disagree on them. Unless they are there, list both in mask.strings.%s",
                role,
                " With vocabulary.match=bytes, the teacher reads them as its own tokens."
                * (role == "teacher"),
            )
