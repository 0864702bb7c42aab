"""Simulated devices pass for accelerators. These patch JAX, so each needs a fresh process."""

import dataclasses
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

import opd_jax
from opd_jax import sharding
from opd_jax.config import validation
from opd_jax.ops import backends, splash
from opd_jax.planning import gpus, layout, lowering

V6E = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")


def lowered(device, memory, platform, overrides=None, config="configs/math.py"):
    jax._src.mesh.AbstractDevice = lambda **_: device
    traced = jax.stages.Traced
    traced.lower = functools.partialmethod(traced.lower, lowering_platforms=(platform,))
    overrides = (overrides or {}) | {"precision.compute": "bfloat16"}
    settings = validation.resolve(opd_jax.load_config(config, overrides=overrides))
    job = layout.job_on(jax.devices(), settings, settings.data.max_prompt_tokens, memory)
    job = dataclasses.replace(job, platform=device.platform)
    settings = layout.choose_together({"": settings}, {"": job})[""]
    (step,) = lowering.programs(settings, job, jax.devices())
    return step.lowered


def print_for_v6e(*chosen):
    print(lowered(V6E, 33.6e9, "tpu", *chosen).as_text())


def print_for_h100():
    card = gpus.CARDS["h100"]
    with gpus.answering_for(card):
        device = jax.sharding.AbstractDevice(card.kind, None, "gpu")
        print(lowered(device, gpus.usable_bytes(card), "cuda").as_text())


def print_partitioned(folder, resident_rules, overrides):
    """Prints a TPU's program after the SPMD partitioner, which is the same on every platform."""

    def reading_all(queries, keys, values, *_, **__):
        return queries * (keys.sum() + values.sum()).astype(queries.dtype)

    # The kernels run inside `shard_map`, where the partitioner does nothing.
    splash.attend = splash.attend_pages = reading_all
    backends.Backend.compiler_options = {}  # A CPU's compiler refuses a TPU's.
    sharding.DECODING.update(resident_rules)
    jax.config.update("jax_enable_compilation_cache", False)
    options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
    compiling = ThreadPoolExecutor().submit(lowered(V6E, 33.6e9, "cpu", overrides).compile, options)
    text = ""
    # The rest of the compiler would take minutes. The entry is last, and ends the file.
    while "ENTRY" not in text or not text.rstrip().endswith("\n}"):
        assert not compiling.done(), compiling.result()
        time.sleep(0.2)
        text = "".join(path.read_text() for path in Path(folder).glob("*after_spmd-partitioning*"))
    print(text, flush=True)
    os._exit(0)
