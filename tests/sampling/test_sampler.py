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


@pytest.mark.parametrize("slots", [0, 1, 5])
def test_slots_refill_at_once_and_decoding_ends_with_the_last_row(pair, slots, monkeypatch):
    calls, decode = [], decoding.TokenDecoder.decode

    def counted(self, cache, ids, positions):
        jax.debug.callback(calls.append, ids)
        return decode(self, cache, ids, positions)

    monkeypatch.setattr(decoding.TokenDecoder, "decode", counted)
    rollout = sample(pair, dataclasses.replace(SETTINGS, slots=slots, max_new_tokens=400))
    jax.effects_barrier()

    busy_until = np.zeros(slots or 12, int)
    for length in rollout.lengths_R:
        busy_until[busy_until.argmin()] += length
    assert len(calls) == busy_until.max()
    assert not rollout.truncated_R.any()
    # The last responses go on in a quarter of the slots.
    last = np.sort(busy_until)[::-1]
    few = len(last) // 4
    assert [len(ids) for ids in calls] == [len(last)] * last[few] + [few] * (last[0] - last[few])


@pytest.mark.parametrize("slots", [0, 5])
def test_the_last_responses_are_the_same_in_fewer_slots_and_across_stages(pair, slots, monkeypatch):
    settings = dataclasses.replace(SETTINGS, slots=slots, max_new_tokens=200)
    expected = sample(pair, settings)
    third, second, longest = np.sort(expected.lengths_R)[-3:].tolist()
    # The cache fills once while prompts wait, and once after the move.
    stages = 3, longest - 1, 200
    assert 3 < third <= second < longest - 1
    monkeypatch.setattr(decoding, "SHORTEST_TAIL", 0)
    monkeypatch.setattr(decoding, "cache_stages", lambda *_: stages)
    both = map(jax.tree.leaves, (expected, sample(pair, settings)))
    for wanted, got in zip(*both, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
