import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.objectives import weighting
from opd_jax.text import masks
from tests.step import stepping

PIECES = ["<", "think", ">", "<th", "ink", ">\n", "</", "x ", " 3", "<think>", "a<think>b", "END"]
VOCABULARY = [piece.encode() for piece in PIECES] + [b"\xc3", b"\xa9", None]
STOP = PIECES.index("END")


@jax.jit
def loss_mask(tables, ids, length):
    return masks.loss_mask(tables, stepping.rows(ids[None], length[None]), top_entropy=1)[0]


def kept(pieces, length=None, **settings):
    ids = [VOCABULARY.index(p if isinstance(p, bytes) else p.encode()) for p in pieces]
    tables = masks.build_tables(VOCABULARY, [STOP], schema.Mask(**settings))
    return loss_mask(tables, np.array(ids), length or len(ids)).tolist()


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["<", "think", ">", "x "], [0, 0, 0, 1]),
        (["x ", "<th", "ink", ">\n"], [1, 0, 0, 0]),
        (["<think>", "x ", "a<think>b"], [0, 1, 0]),
        (["x ", "<", " 3", "think", ">"], [1, 1, 1, 1, 1]),
        (["<", "<", "think", ">", "</", "think", ">"], [1, 0, 0, 0, 0, 0, 0]),
        (["x ", b"\xc3", b"\xa9", b"\xc3"], [1, 0, 0, 1]),
    ],
)
def test_a_string_is_masked_however_it_is_split(pieces, expected):
    assert kept(pieces, strings=("<think>", "</think>", "é")) == expected


def test_padding_does_not_complete_a_string():
    assert kept(["<", "think", ">"], length=2, strings=("<think>",)) == [1, 1, 0]


def test_tokens_by_text_and_by_id():
    assert kept(["<", "x ", "<", "<th", ">"], tokens=("<", 2)) == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(("stop", "expected"), [("keep", [1, 1, 0, 0]), ("mask", [1, 0, 0, 0])])
def test_the_stop_token_is_told_from_padding_with_the_same_id(stop, expected):
    assert kept(["x ", "END", "END", "END"], length=2, stop=stop) == expected


@pytest.mark.parametrize(
    ("token", "fix"), [("</think>", "mask.strings"), (14, "no token"), (-1, "no token")]
)
def test_what_is_no_token_is_refused(token, fix):
    with pytest.raises(UserError, match=fix):
        kept(["<"], tokens=(token,))


@hypothesis.given(
    strings=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    words=st.lists(st.text("ab", min_size=1, max_size=4), min_size=10, max_size=10),
    length=st.integers(1, 10),
)
def test_string_masks_equal_a_plain_search(strings, words, length):
    text = "".join(words[:length])
    owners = [index for index, word in enumerate(words) for _ in word]
    hit = {
        owners[place]
        for string in strings
        for start in range(len(text))
        if text.startswith(string, start)
        for place in range(start, start + len(string))
    }
    tables = masks.build_tables(
        [w.encode() for w in words], [], schema.Mask(strings=tuple(strings))
    )
    actual = loss_mask(tables, np.arange(10), length)
    assert actual.tolist() == [index < length and index not in hit for index in range(10)]


def test_first_only_masks_each_listed_token_once():
    pieces = ["x ", "<", "think", "<", "think", ">"]
    assert kept(pieces, tokens=("<", "think", "ink"), first_only=True) == [1, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("length", "count"), [(1, 1), (4, 1), (10, 7), (90, 63), (14, 9)])
def test_the_entropy_mask_keeps_a_share_of_the_real_positions(length, count):
    entropy = np.random.default_rng(0).uniform(size=100)
    share = 0.7 if length > 4 else 0.2
    rows = stepping.rows(np.zeros((1, 100), int), np.array([length]))
    actual = weighting.highest_entropy(rows._replace(entropy_RT=entropy[None]), share)[0]
    assert set(np.flatnonzero(actual)) == set(np.argsort(entropy[:length])[-count:])


def test_an_id_that_is_no_token_never_stands_for_the_merged_stops():
    tables = masks.build_tables(VOCABULARY, [99, 14, STOP, 0], schema.Mask(stop="merge"))
    assert tables.merged_stops_E.tolist() == [STOP, 0]
