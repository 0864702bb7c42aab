"""The `plan` command, with the real TPU compiler."""

import json
import math
import os
import re
import subprocess
import sys

import pytest

import opd_jax
from opd_jax import main
from opd_jax.planning import slices

VOCABULARY, WIDTH, CAP, LAYERS = 32_768, 256, 2048, 2
SMALLEST_MATRIX = WIDTH * WIDTH // 2

needs_compiler = pytest.mark.skipif(
    not slices.has_compiler(), reason="the TPU compiler is not installed; `make test` installs it"
)


def plan(folder, topology, settings, prelude="", python=sys.executable, **sizes):
    config = {
        "model_type": "qwen2",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 512,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | sizes))
    settings = {"student.model": folder, "teacher.model": folder} | settings
    code = f"{prelude}\nimport sys; from opd_jax.main import main; sys.exit(main())"
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    printed = subprocess.check_output(
        [python, "-c", code, "plan", f"--topology={topology}", *flags, "--workdir=out"],
        cwd=folder,
        env={key: value for key, value in os.environ.items() if key != "XLA_FLAGS"},
        text=True,
    )
    return json.loads((folder / "out" / "plan.json").read_text()), printed


SMALL = {
    "rollout.prompts": 2,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": CAP,
    "rollout.slots": 4,
    "rollout.tensor": 2,
    "data.max_prompt_tokens": 128,
    "train.microbatch_tokens": CAP,
    "mask.strings": "",
}


def elements(array):
    return math.prod(map(int, re.findall(r"\d+", array.partition("[")[2])))


def exchanged_while_decoding(result):
    """The sizes of the arrays, but for the logits, which move from columns to rows."""
    return [
        elements(array)
        for collective in result["decoding_collectives"]
        for array in collective["arrays"]
        if not (collective["operation"] == "all-to-all" and elements(array) == VOCABULARY)
    ]


@needs_compiler
def test_the_step_compiles_with_no_weight_gathered_for_a_token_and_no_whole_logits(tmp_path):
    result, printed = plan(tmp_path, "v6e-4", SMALL)
    assert result["fits"] and result["bytes_per_chip_source"] == "compiler"
    assert 31e9 < result["hbm_bytes_per_chip"] < 35e9
    parts = result["bytes_by_part"]
    assert sum(parts.values()) == pytest.approx(result["bytes_per_chip"]) and parts["scratch"] > 0
    assert parts["student"] == pytest.approx(4 * 2 * VOCABULARY * WIDTH / 4, rel=0.1)

    assert max(exchanged_while_decoding(result)) < SMALLEST_MATRIX / 8
    # Tensor parallelism sums twice in each layer.
    assert sum(c["count"] for c in result["decoding_collectives"] if c["count"] > 1) >= 2 * LAYERS
    assert VOCABULARY < elements(result["largest_array"]) <= CAP * VOCABULARY / 4
    assert "It fits v6e-4" in printed and "Roofline, an estimate" in printed


@needs_compiler
@pytest.mark.slow
def test_a_degree_that_does_not_divide_the_heads_leaves_the_cache_in_place(tmp_path):
    result, _ = plan(tmp_path, "v6e-4", SMALL | {"rollout.tensor": 4})
    assert max(exchanged_while_decoding(result)) < SMALLEST_MATRIX / 8


@needs_compiler
@pytest.mark.slow
def test_those_checks_can_fail(tmp_path):
    faults = (
        "import dataclasses; from opd_jax import sharding; from opd_jax.ops.backends import SIZES\n"
        "sharding.DECODING['width'] = ('fsdp',)\n"
        "SIZES['tpu'] = dataclasses.replace(SIZES['tpu'], head_chunk=4096)"
    )
    result, _ = plan(tmp_path, "v6e-4", SMALL, faults)
    assert max(exchanged_while_decoding(result)) >= SMALLEST_MATRIX / 8
    assert elements(result["largest_array"]) >= CAP * VOCABULARY


@needs_compiler
@pytest.mark.slow
def test_a_layout_that_does_not_fit_gets_one_that_does(tmp_path):
    too_many = {"rollout.prompts": 512, "rollout.slots": 2048, "rollout.tensor": 0}
    result, printed = plan(tmp_path, "v5e-1", SMALL | too_many, num_hidden_layers=8)
    assert not result["fits"] and result["bytes_per_chip"] > result["hbm_bytes_per_chip"]
    proposal = result["proposal"]
    assert proposal["topology"] == "v5e-1" and proposal["layout"]["rollout.slots"] < 2048
    assert proposal["bytes_per_chip"] < result["hbm_bytes_per_chip"]
    assert "This layout fits" in printed


@needs_compiler
@pytest.mark.slow
def test_two_slices_put_the_data_axis_across_them(tmp_path):
    result, _ = plan(tmp_path, "2xv5e-4", SMALL)
    assert result["fits"] and (result["layout"]["mesh.data"], result["chips"]) == (2, 8)


@needs_compiler
@pytest.mark.slow
def test_the_worst_task_decides_and_one_row_a_shard_compiles(tmp_path):
    tasks = {"tasks.sums.weight": 1, "tasks.walk.environment.name": "alfworld"}
    tasks |= {"tasks.walk.environment.max_turns": 2, "tasks.walk.data.max_prompt_tokens": 8192}
    result, printed = plan(tmp_path, "v5e-8", SMALL | tasks | {"mesh.tensor": 2})
    sizes = {name: task["bytes_per_chip"] for name, task in result["tasks"].items()}
    assert result["fits"] and result["bytes_per_chip"] == sizes["walk"] > sizes["sums"]
    assert result["layout"]["tasks.walk.rollout.slots"] == 4 and "worst task's, walk" in printed


def test_slices_by_name():
    assert [slices.parse(name).chips for name in ("v6e-16", "v5p-16", "2xV5litepod-8")] == [
        16,
        8,
        16,
    ]
    with pytest.raises(opd_jax.UserError, match=r"Choose from: v6e-.* v6e-8, v6e-16"):
        slices.parse("v6e-12")
    assert [slices.parse(name).chips for name in ("h100-1", "H200-3", "2xa100-8")] == [1, 3, 16]
    for name in ("h100-0", "h100-12", "h100-2048"):
        with pytest.raises(opd_jax.UserError, match="1 to 8 for one machine, or a multiple of 8"):
            slices.parse(name)


@pytest.mark.parametrize("arguments", [["plan"], ["--topology=v6e-16"]])
def test_plan_and_topology_go_together(arguments, capsys):
    assert main.main(arguments) == 2
    assert "opd plan --topology=" in capsys.readouterr().err
