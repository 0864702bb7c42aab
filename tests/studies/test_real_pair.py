import pytest

import opd_jax
from benchmarks import real_pair


@pytest.mark.slow
def test_each_arm_reports_its_own_runs_and_resumes(pair, tmp_path, monkeypatch):
    small = pair.overrides({"data.source": "builtin:short_sums", "eval.every": 2})
    table = real_pair.run(tmp_path, ["reverse_kl", "topk"], 2, small)
    changes = {"objective.name": "topk", "seed": 1, "data.holdout_seed": 1}
    alone = opd_jax.load_config(overrides=small | changes)
    kl = opd_jax.train(alone, tmp_path / "alone").metrics[-1]["eval/kl"]
    assert table.splitlines()[-1].split(" | ")[2].endswith(f", {kl:.2f}")
    monkeypatch.setattr(opd_jax, "train", lambda *_: pytest.fail("It trained again."))
    assert real_pair.run(tmp_path, ["reverse_kl", "topk"], 2, small) == table
