"""Compiles a config's step with the real TPU compiler, on any machine, and prints its memory.

python -m benchmarks.tpu_compile configs/math.py v6e:4x4 mesh.tensor=4
"""

import argparse
import os

# No TPU is opened, and no metadata server is asked for one.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-16",
    TPU_WORKER_HOSTNAMES="localhost",
)

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import opd_jax
from opd_jax import sharding
from opd_jax.config import validation
from opd_jax.models import weights
from opd_jax.planning import shapes
from opd_jax.step import optimizer, precision, program
from opd_jax.text import masks
from opd_jax.types import PromptPair, Prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="configs/math.py:colab")
    parser.add_argument("topology", nargs="?", default="v5e:2x2")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--chips", type=int, help="use only this many of the topology's chips")
    options = parser.parse_args()
    overrides = dict(override.split("=", 1) for override in options.overrides)
    settings = validation.resolve(opd_jax.load_config(options.config, overrides))

    devices = topologies.get_topology_desc(options.topology, platform="tpu").devices
    mesh = sharding.make_mesh(settings.mesh, devices[: options.chips])
    student, teacher = (shapes.of_model(m.model) for m in (settings.student, settings.teacher))
    dtype = precision.compute_dtype(settings.precision, devices[0])
    count, length = settings.rollout.prompts, settings.data.max_prompt_tokens
    prompts = Prompts(np.zeros((count, length), np.int32), np.ones(count, np.int32))
    vocabulary = [b"x"] * min(student.vocabulary, teacher.vocabulary)
    small_arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding.replicated(mesh)),
        (
            masks.build_tables(vocabulary, [0], settings.mask),
            program.StepInputs(
                PromptPair(prompts, prompts), np.int32(0), np.int32(1), np.float32(0)
            ),
        ),
    )
    with jax.set_mesh(mesh):
        lowered = program.jit_step(settings, student, mesh, dtype).lower(
            optimizer.abstract_state(student, mesh),
            weights.abstract(teacher, mesh, jnp.bfloat16),
            *small_arguments,
        )
    account = lowered.compile().memory_analysis()
    print(
        f"{options.config} on {mesh.size} x {devices[0].device_kind}, {dict(mesh.shape)}, {dtype}: "
        f"{account.argument_size_in_bytes / 1e9:.1f} GB of arguments a chip, "
        f"{account.peak_memory_in_bytes / 1e9:.1f} GB at the peak"
    )


if __name__ == "__main__":
    main()
