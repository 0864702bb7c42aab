"""What `plan` hands to the compiler, for each method's config at its full size.

It is lowered for simulated devices, so it needs no TPU compiler.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import opd_jax
from opd_jax import sharding
from opd_jax.config import validation
from opd_jax.planning import footprint, layout, lowering, plan, slices

CONFIGS = (
    "self_distillation.py",
    "self_distillation.py:live",
    "self_distillation.py:ema",
    "anchored.py",
    "off_policy.py",
    "trd.py",
    "trd.py:self",
    "grpo.py",
    "grpo.py:distil",
    "lora.py",
    "cold_start.py",
    "adapted_teacher.py",
    "stages.py",
)
V6E_BYTES = 33.6e9


def lowered_plan(settings, *_):
    devices = jax.devices()
    job = layout.job_on(devices, settings, settings.data.max_prompt_tokens, V6E_BYTES)
    settings = layout.choose_together({"": settings}, {"": job})[""]
    unsplit = dict.fromkeys(sharding.AXES, 1)
    held = footprint.held_weights(settings, job.student, job.teacher, unsplit)
    learning = lowering.programs(settings, job, devices)[-1]
    arguments = jax.tree.leaves(learning.lowered.in_avals)
    given = sum(math.prod(x.shape) * x.dtype.itemsize for x in arguments)
    assert given == pytest.approx(sum(held.values()), rel=0.01), held
    return {"fits": True, "bytes_per_chip": given, "layout": {}, "proposal": None}


def lower_each():
    plan._of_run = lowered_plan
    for name in CONFIGS:
        settings = validation.resolve(opd_jax.load_config(f"configs/{name}"))
        print(name, plan.make(settings, slices.parse("v6e-8"))["bytes_per_chip"], flush=True)


@pytest.mark.slow
def test_every_method_lowers_with_the_weights_that_plan_counts():
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import {__name__} as tests; tests.lower_each()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8", "HF_HUB_OFFLINE": "1"},
        text=True,
    )
    print(printed)
    sizes = {name: float(size) for name, size in map(str.split, printed.splitlines())}
    live, initial, average = (
        sizes[f"self_distillation.py{kind}"] for kind in (":live", "", ":ema")
    )
    assert len(sizes) == len(CONFIGS)
    # With LoRA the base is held once, and an average adds Qwen2.5-1.5B's adapters of rank 64.
    assert initial == live
    assert average - live == pytest.approx(4 * 73.9e6, rel=0.01)
