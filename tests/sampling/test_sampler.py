import collections
import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from opd_jax.config import schema
from opd_jax.models import decoding
from tests import reference, tiny
from tests.step import stepping

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]
SETTINGS = schema.Sampling(group_size=4, max_new_tokens=20)


def sample(pair, settings, prompts=PROMPTS, seed=0):
    model = tiny.load_decoder(pair.student)
    return stepping.sampled(
        stepping.sampling_program(model, prompts, settings, stepping.tables(), seed)
    )


def test_two_token_responses_follow_the_exact_top_p_distribution(pair):
    model, nucleus = reference.load(pair.student), transformers.TopPLogitsWarper(0.5)

    def next_tokens(response):
        with torch.no_grad():
            scores = nucleus(None, reference.logits(model, PROMPTS[0], [*response, 0])[-1:] / 0.7)
        return {token: p for token, p in enumerate(scores.softmax(-1)[0].tolist()) if p}

    expected = {
        (first, second): p * q
        for first, p in next_tokens([]).items()
        for second, q in next_tokens([first]).items()
    }
    settings = schema.Sampling(
        group_size=20_000,
        max_new_tokens=2,
        temperature=0.7,
        top_p=0.5,
        slots=1000,
        ignore_stop=True,
    )
    counts = collections.Counter(map(tuple, sample(pair, settings, PROMPTS[:1]).ids_RT.tolist()))

    assert len(expected) > 20
    assert counts.keys() == expected.keys()
    wanted = 20_000 * np.array(list(expected.values()))
    assert scipy.stats.chisquare([counts[key] for key in expected], wanted).pvalue > 1e-3


def test_responses_depend_on_the_seed_but_not_on_slots_or_other_rows(pair):
    expected = sample(pair, SETTINGS).ids_RT
    assert len(np.unique(expected, axis=0)) == 12
    fewer = dataclasses.replace(SETTINGS, slots=3, group_size=2)
    np.testing.assert_array_equal(sample(pair, fewer, PROMPTS[:2]).ids_RT, expected[[0, 1, 4, 5]])
    assert (sample(pair, SETTINGS, seed=1).ids_RT != expected).any()


def record_passes(monkeypatch):
    """Returns a list that gets each pass's lengths, which are 0 in idle slots."""
    calls, decode = [], decoding.TokenDecoder.decode

    def counted(self, cache, lanes, ids):
        jax.debug.callback(lambda own: calls.append(np.array(own)), lanes.lengths_B)
        return decode(self, cache, lanes, ids)

    monkeypatch.setattr(decoding.TokenDecoder, "decode", counted)
    return calls


@pytest.mark.parametrize("slots", [0, 1, 5])
def test_slots_refill_at_once_and_decoding_ends_with_the_last_row(pair, slots, monkeypatch):
    calls = record_passes(monkeypatch)
    rollout = sample(pair, dataclasses.replace(SETTINGS, slots=slots, max_new_tokens=400))
    jax.effects_barrier()

    busy_until = np.zeros(slots or 12, int)
    for length in rollout.lengths_R:
        busy_until[busy_until.argmin()] += length
    assert len(calls) == busy_until.max()
    assert not rollout.truncated_R.any()
    # The last responses go on in a quarter of the slots, if that leaves two.
    last = np.sort(busy_until)[::-1]
    few = 0 if slots else 3
    assert [len(ids) for ids in calls] == [len(last)] * last[few] + [few] * (last[0] - last[few])


@pytest.fixture(scope="module")
def with_a_full_cache(tmp_path_factory):
    """The model's projections have biases, which decoding joins as it does their weights."""
    model = tiny.make_model("llama", attention_bias=True, mlp_bias=True)
    decoder = tiny.load_decoder(tiny.save_model(tmp_path_factory.mktemp("biased"), model))
    settings = dataclasses.replace(SETTINGS, max_new_tokens=40)

    def again(**changes):
        own, tables = dataclasses.replace(settings, **changes), stepping.tables(stops=range(5))
        return stepping.sampled(stepping.sampling_program(decoder, PROMPTS, own, tables))

    return model, again(), again


def test_logprobs_through_joined_projections_with_biases_are_pytorchs(with_a_full_cache):
    model, rows, _ = with_a_full_cache
    assert 0 < rows.truncated_R.sum() < 12
    for row, (ids, _) in enumerate(rows.responses()):
        logits = reference.logits(model, PROMPTS[row // 4], ids).detach()
        expected = logits.log_softmax(-1)[range(len(ids)), ids]
        np.testing.assert_allclose(rows.logprobs_RT[row, : len(ids)], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "sizes", "widths"),
    [
        ({"slots": 5, "cache_share": 0.01}, {"pages": (4, 4), "cache_block": 20}, {5}),
        ({"cache_share": 0.3}, {"pages": (8, 8), "passes_a_round": 16, "blind_attempts": 3}, {12}),
        ({"slots": 8}, {"pages": (4, 4), "passes_a_round": 3, "shortest_tail": 0}, {8, 2}),
    ],
    ids=["room for one response", "long rounds and few pages", "a tail"],
)
def test_pages_rounds_and_tails_change_no_response(
    with_a_full_cache, changes, sizes, widths, monkeypatch
):
    _, expected, again = with_a_full_cache
    stepping.resize(monkeypatch, **sizes)
    calls = record_passes(monkeypatch)
    rows = again(**changes)
    jax.effects_barrier()
    for wanted, got in zip(*map(jax.tree.leaves, (expected, rows)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert set(map(len, calls)) == widths
    # Only a response that has lost its pages draws a token twice.
    repeated = sum(map(np.count_nonzero, calls)) - rows.lengths_R.sum()
    assert repeated > 0 if "cache_share" in changes else repeated == 0
