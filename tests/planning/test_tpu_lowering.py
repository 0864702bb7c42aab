"""The paper's recipe as JAX hands it to the TPU compiler. Lowering needs no TPU compiler."""

import dataclasses
import functools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.planning import layout, lowering

OPTIONAL = {
    "precision.int8_cache": True,
    "precision.int8_teacher": True,
    "train.length_buckets": 3,
}


def print_for_v6e(overrides):
    """On simulated devices that pass for TPUs."""
    named = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    jax._src.mesh.AbstractDevice = lambda **_: named
    traced = jax.stages.Traced
    traced.lower = functools.partialmethod(traced.lower, lowering_platforms=("tpu",))
    settings = validation.resolve(opd_jax.load_config("configs/math.py", overrides=overrides))
    job = layout.job_on(jax.devices(), settings, settings.data.max_prompt_tokens, 33.6e9)
    job = dataclasses.replace(job, platform="tpu")
    settings = layout.choose_together({"": settings}, {"": job})[""]
    (lowered,) = lowering.lower(settings, job, jax.devices())
    print(lowered.as_text())


def operations_on(program, elements):
    """Those that read or give an array of so many elements, other than loops and calls."""
    found, opened = set(), []
    for line in program.splitlines():
        name = re.search(r"(?:stablehlo|chlo)\.(\w+)", line)
        name = opened.pop() if line.lstrip().startswith("})") else name and name[1]
        if line.endswith("({"):  # Its types come after its body.
            opened.append(name)
        shapes = re.findall(r"tensor<((?:\d+x)+)", line)
        if any(math.prod(map(int, shape.split("x")[:-1])) == elements for shape in shapes):
            found.add(name)
    return found - {None, "while", "return"}


@pytest.mark.parametrize("overrides", [{}, pytest.param(OPTIONAL, marks=pytest.mark.slow)])
def test_the_recipe_lowers_with_its_kernels_and_asks_for_no_copy_of_its_cache(overrides):
    overrides = overrides | {"precision.compute": "bfloat16"}
    program = subprocess.check_output(
        [sys.executable, "-c", f"import {__name__} as tests; tests.print_for_v6e({overrides})"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "16", "HF_HUB_OFFLINE": "1"},
        text=True,
    )
    kernels = " ".join(re.findall(r'kernel_name = "(\w+)"', program))
    assert "paged" in kernels and "splash" in kernels
    # Key-value heads, layers, responses, positions and channels.
    stored = set(re.findall(r"tensor<4x28x128x18432x128x(\w+)>", program))
    assert stored == {"i8" if "precision.int8_cache" in overrides else "bf16"}
    # A chip has one key-value head of 32 responses, in whatever shape.
    whole = 4 * 28 * 128 * 18432 * 128
    assert operations_on(program, whole // 16) == {"reshape", "scatter", "custom_call"}
    assert operations_on(program, whole) == {
        "broadcast_in_dim",  # The empty cache.
        *("dynamic_slice", "dynamic_update_slice"),  # A slot takes a prompt.
    }
