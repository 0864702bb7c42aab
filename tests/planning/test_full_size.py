"""The paper's recipe at full size, as far as it can be compiled with no accelerator's compiler."""

import collections
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opd_jax.planning import compiled_text

OPTIONAL = {
    "precision.int8_cache": True,
    "precision.int8_teacher": True,
}
LONG_TAIL = {"rollout.draft_tokens": 7, "rollout.max_age": 32, "rollout.stop_loops": True}


def printed(function, devices, *arguments):
    code = f"from tests.planning import stand_ins; stand_ins.{function}(*{arguments})"
    return subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "HF_HUB_OFFLINE": "1"},
        text=True,
    )


def operations_on(program, elements):
    """Those that read or give so many elements in heads of 128 channels, but loops and calls."""
    found, opened = set(), []
    for line in program.splitlines():
        name = re.search(r"(?:stablehlo|chlo)\.(\w+)", line)
        name = opened.pop() if line.lstrip().startswith("})") else name and name[1]
        if line.endswith("({"):  # Its types come after its body.
            opened.append(name)
        shapes = re.findall(r"tensor<((?:\d+x)+128x)[a-z]", line)
        if any(math.prod(map(int, shape.split("x")[:-1])) == elements for shape in shapes):
            found.add(name)
    return found - {None, "while", "return"}


@pytest.mark.parametrize("overrides", [{}, pytest.param(OPTIONAL, marks=pytest.mark.slow)])
def test_the_recipe_lowers_with_its_kernels_and_asks_for_no_copy_of_its_cache(overrides):
    program = printed("print_for_v6e", 16, overrides)
    kernels = " ".join(re.findall(r'kernel_name = "(\w+)"', program))
    assert "paged" in kernels and "splash" in kernels
    # A chip has one key-value head of 32 responses, each in 18 pages of 1,024 positions.
    pages = 32 * 18
    stored = set(re.findall(rf"tensor<{16 * pages}x1x1024x128x(\w+)>", program))
    assert stored == {"i8" if "precision.int8_cache" in overrides else "bf16"}
    own = pages * 1024 * 128
    assert operations_on(program, own) == {"reshape", "scatter", "custom_call"}
    assert operations_on(program, 16 * own) == {"broadcast_in_dim"}  # The empty cache.


@pytest.mark.slow
def test_it_lowers_with_its_kernels_when_it_drafts_and_carries_over():
    program = printed("print_for_v6e", 16, LONG_TAIL)
    kernels = " ".join(re.findall(r'kernel_name = "(\w+)"', program))
    assert "paged" in kernels and "splash" in kernels and "callback" not in program


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["", ":moe", ":3.5"])
def test_the_qwen3_recipes_lower_with_their_kernels(preset):
    program = printed("print_for_v6e", 16, {}, f"configs/qwen3.py{preset}")
    kernels = " ".join(re.findall(r'kernel_name = "(\w+)"', program))
    assert "paged" in kernels and "splash" in kernels and "callback" not in program
    assert ("ragged_dot" in program) == (preset == ":moe")


def test_the_recipe_lowers_for_cuda_with_cudnn_at_lengths_that_it_is_sound_at():
    program = printed("print_for_h100", 8)
    assert "tpu_custom_call" not in program and "callback" not in program
    # Each call's name, and its queries' and keys' lengths, heads and type.
    shape = r"tensor<\d+x(\d+)x(\d+)x128x(\w+)>"
    calls = re.findall(rf"__cudnn\$(\w+).*? : \({shape}, {shape}", program)
    assert {call[3] for call in calls} == {"bf16"}
    of_sequences = [(name, int(q), int(k)) for name, q, heads, _, k, *_ in calls if heads == "28"]
    names, queries, keys = map(set, zip(*of_sequences, strict=True))
    assert names == {"fmhaSoftmax", "fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"}
    assert 18_432 in keys and all(length % 128 == 0 for length in queries | keys)
    # Decoding reads a page for the query heads that share it.
    assert {(q, k) for _, q, heads, _, k, *_ in calls if heads == "1"} == {("8", "1024")}


# Of one device, in a pass of the token loop. The embedding's sum and two in each layer come on top.
MOST_COLLECTIVES = {"all-gather": 13, "all-reduce": 4, "all-to-all": 1}
# The logits of 32 slots, of which a device has a quarter.
MOST_ELEMENTS = 32 * 152_064 // 4


def exchanged_for_a_token(tmp_path, rules, overrides=None):
    program = compiled_text.CompiledText(
        printed("print_partitioned", 16, str(tmp_path), rules, overrides)
    )
    (loop,) = compiled_text.token_loops(program)
    counts = collections.Counter()
    for collective in loop.collectives:
        counts[collective.operation] += collective.times
    counts["all-reduce"] -= 1 + 2 * 28
    return counts, max(array.size for each in loop.collectives for array in each.results)


@pytest.mark.parametrize("overrides", [{}, pytest.param(LONG_TAIL, marks=pytest.mark.slow)])
def test_a_token_keeps_to_its_budget_of_collectives_on_sixteen_chips(tmp_path, overrides):
    counts, largest = exchanged_for_a_token(tmp_path, {}, overrides)
    assert counts["all-reduce"] >= 0
    assert counts <= collections.Counter(MOST_COLLECTIVES)
    assert largest <= MOST_ELEMENTS


@pytest.mark.slow
def test_weights_that_stay_split_break_that_budget(tmp_path):
    counts, largest = exchanged_for_a_token(tmp_path, {"width": ("fsdp",)})
    assert not counts <= collections.Counter(MOST_COLLECTIVES) and largest > MOST_ELEMENTS
