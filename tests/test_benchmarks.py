"""The benchmarks' own peer computes the loss that it stands for, on the lengths that we do."""

import subprocess
import sys

import pytest
import torch

import opd_jax
from benchmarks import __main__ as command
from benchmarks import compare, opd_side, pytorch_side, random_models, signals, workloads
from opd_jax import compiling
from opd_jax.config import validation
from opd_jax.planning import slices
from opd_jax.setup.task import set_up
from tests import reference


def test_the_plain_step_has_the_top_k_loss_of_unpadded_rows(tmp_path):
    random_models.write_narrow(tmp_path, 512, (32, 48))
    pair = workloads.random_pair(tmp_path, group_size=1, new_tokens=3)
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    prompts = pytorch_side.prompts(pair)
    ids = pytorch_side.generate(student, pair, prompts)
    real = torch.nn.functional.pad(prompts["attention_mask"], (0, 3), value=1)
    assert not real.all()

    losses = []
    for row, is_real in zip(ids, real.bool(), strict=True):
        ours, theirs = (model(row[None, is_real]).logits[0, -4:-1] for model in (student, teacher))
        support = theirs.argsort(descending=True)[:, :32]
        p, q = (
            torch.distributions.Categorical(logits=x.gather(1, support)) for x in (ours, theirs)
        )
        losses.append(torch.distributions.kl_divergence(p, q))
    actual = pytorch_side.loss(student, teacher, ids, real, 3)
    assert actual.item() == pytest.approx(torch.cat(losses).sum().item(), rel=1e-3)
    assert pytorch_side.measure(pair, 2, microbatch_rows=1)["tokens_per_step"] == [6, 6]


@pytest.mark.slow
def test_both_sides_write_uneven_lengths_from_one_saved_chain(tmp_path):
    random_models.write_narrow(tmp_path, 1024, (16, 16), layers=1)
    pair = workloads.random_pair(tmp_path, group_size=24, new_tokens=160, lengths="late")
    random_models.make_chain(pair)
    overrides = {"log.signals": False}
    config = opd_jax.load_config(overrides=pair.settings(tmp_path) | overrides)
    with compiling.keeping_programs():
        seconds, lengths_R = opd_side.measure_phases(
            opd_side.Run(set_up(validation.resolve(config)))
        )
    assert list(seconds) == ["rollout", "score", "update"]
    assert len(set(lengths_R)) > 20
    torch.manual_seed(0)
    (theirs,) = pytorch_side.measure(pair, 1, microbatch_rows=16)["tokens_per_step"]
    # 5,900 of 16,384, within three standard errors.
    assert [lengths_R.mean(), theirs / pair.rows] == pytest.approx([57, 57], abs=20)


@pytest.mark.slow
def test_the_signals_can_be_timed_on_their_own(tmp_path):
    random_models.write_narrow(tmp_path, 512, (16, 16), layers=1)
    pair = workloads.random_pair(tmp_path, group_size=2, new_tokens=8)
    config = opd_jax.load_config(overrides=pair.settings(tmp_path))
    with compiling.keeping_programs():
        assert signals.alone(opd_side.Run(set_up(validation.resolve(config)))) > 0


@pytest.mark.slow
@pytest.mark.skipif(not slices.has_compiler(), reason="needs the TPU compiler")
def test_tpu_compile_reports_the_memory_of_a_step(tmp_path):
    random_models.write_narrow(tmp_path, 512, (16, 16), layers=1)
    settings = workloads.random_pair(tmp_path, group_size=2, new_tokens=8).settings(tmp_path)
    settings |= {"data.max_prompt_tokens": 16, "log.signals": False}
    arguments = ["--chips=1", "configs/demo.py", "v5e:2x2"]
    arguments += [f"{key}={value}" for key, value in settings.items()]
    program = [sys.executable, "-m", "benchmarks.tpu_compile", *arguments]
    assert "GB a chip at the peak" in subprocess.check_output(program, text=True)


def test_a_peer_that_runs_out_of_memory_does_not_end_a_case(monkeypatch, capsys):
    def measured(function, name, scratch, rows=None, peer=None):
        if rows == 64:
            raise RuntimeError("CUDA out of memory")
        seconds = 9.0 if peer else {"dense": 2.0, "moe": 3.0}[name]
        figures = {"step_seconds": [seconds], "tokens_per_step": [64 * 128], "peak_gb": 1.0}
        return figures | {"phases": {}, "utilisation": [], "compile_seconds": 0}

    monkeypatch.setattr(compare, "in_fresh_process", measured)
    command.main(["families", "--workload", "dense", "moe"])
    printed = capsys.readouterr().out
    assert "TRL, 64 rows a micro-batch: out of memory" in printed
    assert "opd_jax has 3.00 times this speed" in printed
    assert "Experts take 1.50 times the dense step." in printed
