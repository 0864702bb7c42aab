"""The counters of work, against what spies inside the compiled programs saw."""

import jax
import pytest

import opd_jax
from opd_jax.models import decoding
from opd_jax.step import microbatches
from opd_jax.types import Prompts
from tests import tiny
from tests.commands.test_evaluate import QUESTIONS, interrupt_sampling
from tests.sources.test_agents import AGENT
from tests.sources.test_writers import TRD


@pytest.fixture
def passes(monkeypatch):
    """The slots of each pass of a model."""
    seen, decode = [], decoding.TokenDecoder.decode

    def counted(self, cache, ids, positions):
        jax.debug.callback(lambda ids: seen.append(len(ids)), ids)
        return decode(self, cache, ids, positions)

    monkeypatch.setattr(decoding.TokenDecoder, "decode", counted)
    return seen


def one_step(pair, workdir, changes):
    changes = changes | {"steps": 1, "eval.every": 0, "log.signals": False}
    (logged,) = opd_jax.train(pair.config(changes), workdir).metrics
    jax.effects_barrier()
    return logged, tiny.read_jsonl(workdir / "rollouts/1.jsonl")


def test_a_step_counts_its_passes_its_slots_and_its_buckets(pair, tmp_path, monkeypatch, passes):
    monkeypatch.setattr(microbatches, "SHORTEST_BUCKET", 8)
    monkeypatch.setattr(decoding, "SHORTEST_TAIL", 8)
    changes = {"rollout.max_new_tokens": 32, "rollout.slots": 8, "train.length_buckets": 3}
    logged, rows = one_step(pair, tmp_path, changes | {"train.microbatch_tokens": 1})
    lengths = [len(row["response_ids"]) for row in rows]
    assert set(passes) == {8, 2}
    assert logged["perf/decode_steps"] == len(passes)
    assert logged["perf/slot_use"] == pytest.approx(sum(lengths) / sum(passes))

    # Alone in its micro-batch, each row runs at the shortest length that holds it.
    padded = [min(size for size in (8, 16, 32) if size >= length) for length in lengths]
    assert len(set(padded)) > 1
    prompts = {tuple(row["prompt_ids"]) for row in rows}
    asked = [[{"role": "user", "content": prompt}] for prompt in tiny.PROMPTS]
    ids = tiny.make_tokenizer().apply_chat_template(asked, add_generation_prompt=True).input_ids
    computed = sum(padded) + Prompts.of([*prompts], max(map(len, ids))).ids_PS.size
    assert logged["perf/padding"] == pytest.approx(
        computed / (sum(lengths) + sum(map(len, prompts)))
    )


@pytest.mark.parametrize("method", [AGENT, TRD], ids=["agent", "rewrite"])
def test_all_token_loops_of_a_step_count(pair, tmp_path, passes, method):
    logged, _ = one_step(pair, tmp_path, method)
    assert logged["perf/decode_steps"] == len(passes) > method["rollout.max_new_tokens"]
    assert 0 < logged["perf/slot_use"] <= 1 <= logged["perf/padding"]


def evaluated(pair, tmp_path, changes):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", QUESTIONS)
    own = {"eval.sources": str(source), "eval.batch_size": 2, "eval.grader": lambda _: True}
    return pair.config(own | changes)


def test_an_evaluation_counts_its_benchmarks_and_its_held_out_prompts(pair, tmp_path, passes):
    config = evaluated(pair, tmp_path, {"steps": 1, "eval.every": 1, "log.signals": False})
    before, after = opd_jax.train(config, tmp_path / "run").metrics
    jax.effects_barrier()
    counted = before["eval/decode_steps"], after["eval/decode_steps"], after["perf/decode_steps"]
    assert sum(counted) == len(passes) and min(counted) > 0


def test_an_interrupted_evaluation_counts_both_parts(pair, tmp_path, monkeypatch, passes):
    config = evaluated(pair, tmp_path, {"teacher.model": ""})
    interrupt_sampling(monkeypatch, at=2)
    with pytest.raises(KeyboardInterrupt):
        opd_jax.evaluate(config, tmp_path / "run")
    first_part = len(passes)
    counted = opd_jax.evaluate(config, tmp_path / "run").metrics["eval/decode_steps"]
    jax.effects_barrier()
    assert 0 < first_part < counted == len(passes)
