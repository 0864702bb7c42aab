"""The paper's recipe as JAX hands it to the TPU compiler. Lowering needs no TPU compiler."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.planning import layout, tpu_step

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
    (lowered,) = tpu_step.lower(settings, job, jax.devices())
    print(lowered.as_text())


@pytest.mark.parametrize("overrides", [{}, pytest.param(OPTIONAL, marks=pytest.mark.slow)])
def test_the_recipe_lowers_with_its_kernels_and_a_cache_of_the_right_type(overrides):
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
