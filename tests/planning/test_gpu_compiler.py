"""The `plan` command, with XLA's real GPU compiler. `make test-gpu-compiler` runs these."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.planning import test_plan
from tests.planning.test_plan import LAYERS, SMALL, SMALLEST_MATRIX, VOCABULARY, WIDTH

PYTHON = os.environ.get("OPD_GPU_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="`make test-gpu-compiler` installs the GPU compiler"),
]
plan = functools.partial(test_plan.plan, python=PYTHON)


def test_one_card_reads_its_weights_once_a_pass_and_leaves_its_cache_to_cudnn(tmp_path):
    result, printed = plan(tmp_path, "a100-1", SMALL | {"rollout.tensor": 1})
    assert result["fits"] and result["bytes_per_chip_source"] == "compiler"
    assert result["attention_kernels"] == ["cudnn"] and result["compile_seconds"] > 0
    assert "It fits a100-1" in printed and "no copy of the cache" in printed

    loop = result["token_loops"][-1]
    assert (loop["collectives"], loop["cache_copies"]) == ([], {})
    # Each of 4 slots has 9 pages, with 2 heads of 64 channels. cuDNN reads only the filled ones.
    assert (loop["cache"], loop["cache_bytes_read"]) == ("bf16[36,2,256,64]", 0)
    weights = 2 * (VOCABULARY * WIDTH + LAYERS * 3 * WIDTH * (WIDTH + 512))
    assert weights < loop["bytes_read"] - loop["cache_bytes_read"] < 1.5 * weights


@pytest.mark.parametrize("topology", ["h100-4", "h200-16"])
def test_no_weight_moves_for_a_token(tmp_path, topology):
    result, _ = plan(tmp_path, topology, SMALL | {"rollout.prompts": 8, "rollout.slots": 8})
    assert result["fits"] and result["attention_kernels"] == ["cudnn"]
    assert not any(loop["cache_copies"] for loop in result["token_loops"])
    arrays = [array for each in result["decoding_collectives"] for array in each["arrays"]]
    # The logits move too, in float32.
    assert max(test_plan.elements(a) for a in arrays if "bf16" in a) < SMALLEST_MATRIX / 8
    # Tensor parallelism sums twice in each layer.
    sums = [c["count"] for c in result["decoding_collectives"] if c["operation"] == "all-reduce"]
    assert sum(sums) >= 2 * LAYERS


def test_plain_attention_is_compiled_where_a_run_would_use_it(tmp_path):
    changes = {"rollout.tensor": 1, "rollout.max_new_tokens": 64, "precision.compute": "float32"}
    result, printed = plan(tmp_path, "h100-1", SMALL | changes)
    assert result["attention_kernels"] == [] and "only plain XLA" in printed


@pytest.mark.parametrize("config", ["", ":fast --config.rollout.draft_tokens=7"])
def test_the_papers_recipe_fits_eight_h100s(tmp_path, config):
    flags = f"--config=configs/math.py{config}".split()
    command = "plan", *flags, "--topology=h100-8", f"--workdir={tmp_path}"
    subprocess.run(
        [PYTHON, "-m", "opd_jax.main", *command], cwd=Path(__file__).parents[2], check=True
    )
    result = json.loads((tmp_path / "plan.json").read_text())
    assert result["fits"] and result["attention_kernels"] == ["cudnn"]
    assert not any(loop["cache_copies"] for loop in result["token_loops"])
