"""Each signal again in NumPy, from transformers' logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import opd_jax
from opd_jax.config import schema
from opd_jax.diagnostics import text_signs
from opd_jax.ops import head
from opd_jax.step import signals
from opd_jax.text import vocabulary
from tests import reference, tiny
from tests.step import stepping


def repeats(ids):
    grams = [tuple(ids[max(t - 2, 0) : t + 1]) for t in range(len(ids))]
    return np.array([t >= 2 and grams[t] in grams[:t] for t in range(len(ids))], bool)


def of_tokens(rows):
    log_p, log_q, trains = (
        np.concatenate([row[key] for row in rows])
        for key in ("student_logprobs", "teacher_logprobs", "loss_mask")
    )
    position = np.concatenate([np.arange(len(row["response_ids"])) for row in rows])
    gap, loops = log_p - log_q, np.concatenate([repeats(row["response_ids"]) for row in rows])
    expected = {
        "repetition": loops.mean(),
        "negative_reward": (gap > 0).mean(),
        "log_ratio": gap.mean(),
        "forbidden": (gap > 10)[trains > 0].mean(),
        "teacher_prob_elsewhere": np.exp(log_q[~loops]).mean(),
    }
    if loops.any():
        expected["teacher_prob_in_loops"] = np.exp(log_q[loops]).mean()
    for start, end in ((0, 16), (16, 64), (64, 256), (256, 1024)):
        if len(inside := gap[(start <= position) & (position < end)]):
            for q in (5, 50, 95):
                expected[f"gap_from_{start}_p{q:02d}"] = np.percentile(inside, q, method="lower")
    return expected


def at_position(p, q, k):
    support = np.argsort(-q)[:k]
    both = np.intersect1d(support, np.argsort(-p)[:k])
    ours, theirs = p[both] / p[both].sum(), q[both] / q[both].sum()
    return {
        "overlap": len(both) / k,
        "overlap_advantage": (ours * np.log(theirs / ours)).mean() if len(both) else np.nan,
        "student_mass_on_overlap": p[both].sum(),
        "teacher_mass_on_overlap": q[both].sum(),
        "student_mass_on_support": p[support].sum(),
        "teacher_mass_on_support": q[support].sum(),
        "teacher_entropy": special.entr(q).sum(),
        "entropy_gap": abs(special.entr(q).sum() - special.entr(p).sum()),
    }


def of_distributions(rows, config):
    models, found, weights = (
        [reference.load(m.model) for m in (config.student, config.teacher)],
        [],
        [],
    )
    for row in rows:
        p, q = (x.detach().softmax(-1).numpy() for x in reference.both_logits(*models, row))
        length, total = len(row["response_ids"]), sum(row["response_ids"])
        for t in (np.arange(4) * length + total % length) // 4:
            found.append(at_position(p[t], q[t], config.objective.k))
            weights.append(length)
    values = {name: np.ma.masked_invalid([one[name] for one in found]) for name in found[0]}
    assert 0 < values["overlap_advantage"].count() < len(found)
    return {name: np.ma.average(x, weights=weights) for name, x in values.items()}


@pytest.mark.parametrize("name", ["topk", pytest.param("reverse_kl", marks=pytest.mark.slow)])
def test_a_runs_signals_are_those_of_numpy(pair, name, tmp_path):
    changes = {"steps": 1, "log.signals": True, "objective.name": name, "objective.k": 16}
    config = pair.config(changes | {"rollout.max_new_tokens": 24, "train.microbatch_tokens": 120})
    (metrics,) = opd_jax.train(config, tmp_path).metrics
    rows = tiny.read_jsonl(tmp_path / "rollouts/1.jsonl")
    logged = {key[7:]: value for key, value in metrics.items() if key.startswith("signal/")}
    del logged["sampler_logprob_gap"]
    expected = of_tokens(rows) | of_distributions(rows, config) | {"hedging": 0}
    assert logged == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert all("".join(row["tokens"]) == row["response"] for row in rows)


@pytest.mark.parametrize(("longest", "cap"), [(100, 300), (256, 2048), (257, 2048)])
def test_token_signals_with_loops_forbidden_tokens_and_padding(longest, cap):
    random, lengths = np.random.default_rng(0), np.array([70, 0, 3, 1, 41, longest])
    ids, mask = random.integers(0, 4, (6, cap)), random.random((6, cap)) < 0.7
    log_p, log_q = -random.exponential([[[1]], [[5]]], (2, 6, cap)).astype(np.float32)
    found = jax.jit(signals.of_tokens)(stepping.rows(ids, lengths, log_p), log_q, mask)
    names = "response_ids", "student_logprobs", "teacher_logprobs", "loss_mask"
    rows = [
        {name: x[row][:length] for name, x in zip(names, (ids, log_p, log_q, mask), strict=True)}
        for row, length in enumerate(lengths)
    ]
    expected = of_tokens(rows)
    assert expected["forbidden"] > 0 and expected["repetition"] > 0.2
    assert {k: float(x) for k, x in found.items() if not np.isnan(x)} == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize(("length", "count"), [(1, 4), (3, 4), (10, 4), (450, 7), (2048, 32)])
def test_probes_favour_no_position(length, count):
    ids = np.zeros((length, 2048), np.int32)
    ids[:, 0] = np.arange(length)
    weights = signals._probe_weights(stepping.rows(ids, np.full(length, length)))
    # A probe weighs `length / count`, and each position has `count` of them over all the shifts.
    np.testing.assert_allclose(weights.sum(0), length * (np.arange(2048) < length), rtol=1e-5)
    assert (weights > 0).sum(1).tolist() == [min(count, length)] * length


@pytest.mark.parametrize("cap", [400, 4096])
def test_a_response_is_probed_and_weighted_by_its_own_length_whatever_the_cap(cap):
    random, lengths = np.random.default_rng(0), np.array([5, 0, 330, 400])
    ids, hidden = random.integers(0, 9, (4, 4096)), random.normal(size=(2, 4, 4096, 6))
    ids, hidden, weight = ids[:, :cap], hidden[:, :, :cap], random.normal(size=(9, 6))
    own = head.make_head(jnp.asarray(weight), jnp.ones(9, bool), jnp.float32)
    spec = stepping.source(schema.Settings(objective=schema.Objective("topk", k=3))).spec

    @jax.jit
    def means(ids, student, teacher):
        rows = stepping.rows(ids, jnp.asarray(lengths))
        checks = signals.SpotChecks(spec, stepping.tables(9, [0]), rows, own, own)
        return signals.means(checks(stepping.row_by_row(rows), student, teacher)[1])

    entropy, expected = special.entr(special.softmax(hidden[1] @ weight.T, -1)).sum(-1), 0
    for row, count in ((0, 4), (2, 5), (3, 6)):
        length = lengths[row]
        places = (np.arange(count) * length + ids[row, :length].sum() % length) // count
        expected += entropy[row, places].mean() * length / lengths.sum()
    assert means(ids, *hidden)["teacher_entropy"] == pytest.approx(expected, 1e-4)


def test_hedging_counts_whole_words_in_any_case():
    texts = ["Wait, maybe not. Hmm... CHECK it.", "The waiter is unlikely to recheck; he might."]
    assert text_signs.hedges_per_thousand_tokens(texts, 250) == 20


def test_a_split_character_belongs_to_the_token_that_completes_it():
    assert vocabulary.pieces([b"a\xc3", b"\xa9b"], [0, 1, 0]) == ["a", "éb", "a\ufffd"]
