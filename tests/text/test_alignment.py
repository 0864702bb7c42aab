"""Spelling any bytes in another tokenizer, and aligning the two."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import pytest
import tokenizers
import transformers

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.text import masks, matching, translation, vocabulary
from opd_jax.types import Rows
from tests import tiny


def side(tokenizer):
    return matching.Side(tokenizer, vocabulary.token_bytes(tokenizer), [tokenizer.eos_token_id])


def match(student, teacher, method="auto", **mask):
    return matching.match(student, teacher, method, schema.Mask(**mask))


@pytest.mark.parametrize("method", ["ids", "bytes"])
@pytest.mark.parametrize(
    ("theirs", "stop", "merged"),
    [
        ([tiny.END_OF_TEXT], "auto", {tiny.IM_END, tiny.END_OF_TEXT}),
        ([tiny.END_OF_TEXT], "keep", None),
        ([tiny.END_OF_TEXT, tiny.IM_END], "auto", None),
    ],
)
def test_stop_tokens_are_merged_by_default_where_they_differ(method, theirs, stop, merged):
    both = side(tiny.make_tokenizer())
    student = dataclasses.replace(both, stop_ids=[tiny.IM_END, tiny.END_OF_TEXT])
    teacher = dataclasses.replace(both, stop_ids=theirs)
    stops_E = match(student, teacher, method, stop=stop).tables.merged_stops_E
    assert (stops_E if stops_E is None else set(stops_E.tolist())) == merged


def sentencepiece_like(byte_fallback=True):
    """It normalises, adds a space in front, and has whole characters as tokens."""
    merges = [("▁", "t"), ("h", "i"), ("▁t", "hi"), ("n", "k"), ("é", "é")]
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)] * byte_fallback
    words = ["<unk>", "</s>", *fallbacks, *"▁thinké<>", *map("".join, merges)]
    model = tokenizers.models.BPE(
        {word: i for i, word in enumerate(words)},
        merges,
        unk_token="<unk>",
        byte_fallback=byte_fallback,
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


STUDENT = side(tiny.make_tokenizer())
TEACHERS = {
    "bytes": side(tiny.make_tokenizer(merges=[("Ã", "©"), ("h", "i"), ("hi", "n"), ("Ġ", "t")])),
    "sentencepiece": side(sentencepiece_like()),
}
ALIGNERS = {name: match(STUDENT, teacher).aligner for name, teacher in TEACHERS.items()}
WORDS = [b"th", b"in", b"k", b"think", b"h", b"i", b"n", b"t", b" ", b"<", b"e", b"\n"]
# Parts of é, of a combining accent and of an emoji, and a byte that UTF-8 never has.
WORDS += [bytes([byte]) for byte in b"\xc3\xa9\xcc\x81\xf0\x9f\x98\xff"]


def aligned_rows(aligner, words, cap=None):
    ids = [STUDENT.tokens.index(word) for word in words]
    return aligner(Rows.of([ids], 1, cap or len(ids), ()))


def align(aligner, words, cap=None):
    return aligned_rows(aligner, words, cap).alignment


@pytest.mark.parametrize("name", TEACHERS)
@hypothesis.settings(max_examples=200)
@hypothesis.given(words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=12))
@hypothesis.example(words=[b"e", b"\xcc", b"\x81", b"\xf0", b"\x9f", b"\x98", b"\x81", b"\xc3"])
def test_spans_are_the_smallest_that_both_segment_whole(name, words):
    alignment = align(ALIGNERS[name], words, cap=12)
    ids, spans = alignment.row(0)
    theirs = [TEACHERS[name].tokens[i] for i in ids]
    assert b"".join(theirs) == b"".join(words)

    our_starts, their_starts = (
        [0, *itertools.accumulate(map(len, w))][:-1] for w in (words, theirs)
    )
    shared = sorted({*our_starts} & {*their_starts})

    def span_start(offset):
        return max(start for start in shared if start <= offset)

    assert spans == [our_starts.index(span_start(offset)) for offset in their_starts]
    for t, offset in enumerate(our_starts):
        assert alignment.span_RT[0, t] == our_starts.index(span_start(offset))
        assert alignment.teacher_position_RT[0, t] == their_starts.index(span_start(offset))
    assert alignment.scored_RT[0].tolist() == [t < len(words) for t in range(12)]


def test_the_teacher_reads_its_own_tokens():
    words = [b" ", b"think", b" ", b"\xc3", b"\xa9", b"\xc3", b"\xa9"]
    for name, teacher in TEACHERS.items():
        assert align(ALIGNERS[name], words).row(0)[0] == teacher.tokenizer.encode(" think éé")


def test_a_stop_token_becomes_the_teachers_own():
    alignment = align(ALIGNERS["sentencepiece"], [b"k", b"<|im_end|>"])
    assert TEACHERS["sentencepiece"].tokenizer.convert_ids_to_tokens(alignment.row(0)[0]) == [
        "k",
        "</s>",
    ]


def test_what_the_teacher_cannot_spell_is_not_scored():
    aligner = match(STUDENT, side(sentencepiece_like(byte_fallback=False))).aligner
    alignment = align(aligner, [b"k", b"z", b"\xff", b"t"])
    assert alignment.scored_RT[0].tolist() == [True, False, False, True]
    assert alignment.row(0)[1] == [0, 3]


def test_what_does_not_fit_the_teachers_length_is_not_scored():
    alignment = align(ALIGNERS["sentencepiece"], [b"<|im_start|>"] * 8)
    assert alignment.teacher_ids_RU.shape[-1] == 48  # Each takes 12 tokens.
    assert alignment.scored_RT[0].tolist() == [True] * 4 + [False] * 4


def test_a_span_that_is_masked_in_part_is_masked_whole():
    rows = aligned_rows(ALIGNERS["bytes"], [b"k", b"h", b"i", b"n", b"k"])
    tables = masks.build_tables(STUDENT.tokens, [], schema.Mask(tokens=("i",)))
    kept = masks.loss_mask(tables, rows, top_entropy=1)
    assert kept[0].tolist() == [True, False, False, False, True]


def test_added_tokens_are_matched_by_text_and_spelled_out_on_device(monkeypatch):
    monkeypatch.setattr(translation, "SPARE_POSITIONS", 2)
    student = side(tiny.make_tokenizer(specials=[*tiny.SPECIALS, "<think>"]))
    teacher = side(
        tiny.make_tokenizer(specials=["<|im_start|>", "<|endoftext|>", "<a>", "<|im_end|>"])
    )
    found = match(student, teacher)
    assert found.aligner is None and found.tables.merged_stops_E is None
    counterparts = found.tables.translation.teacher_id_V.tolist()
    assert [teacher.tokens[i] for i in counterparts[:-1]] == student.tokens[:-1]
    assert not found.tables.is_compared_V[-1]

    rows = Rows.of([student.tokenizer.encode("<think><|im_start|><think>k")], 1, 4, ())
    alignment = translation.aligned(rows, found.tables.translation).alignment
    assert alignment.row(0)[0][:4] == teacher.tokenizer.encode("<think><|im_start|>")
    assert alignment.teacher_position_RT[0, :3].tolist() == [0, 3, 4]
    assert alignment.scored_RT[0].tolist() == [True, True, False, False]


def test_of_two_ids_with_one_text_only_one_is_matched():
    assert vocabulary.counterparts([b"a", b"b", b"a", None], [b"c", b"a", b"b"]) == [-1, 2, 1, -1]


def test_matching_by_text_is_refused_for_different_tokenizers():
    with pytest.raises(UserError, match="different tokenizers"):
        match(STUDENT, TEACHERS["bytes"], "text")
