"""Compiles a config's step for any TPU shape, such as one that `plan` has no name for.

python -m benchmarks.tpu_compile configs/math.py v6e:4x4 mesh.tensor=4
"""

import argparse
import math

import jax

import opd_jax
from opd_jax.config import validation
from opd_jax.planning import layout, lowering, slices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="configs/math.py:colab")
    parser.add_argument("topology", nargs="?", default="v5e:2x2")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--chips", type=int, help="use only this many of the topology's chips")
    options = parser.parse_args()
    overrides = dict(override.split("=", 1) for override in options.overrides)
    settings = validation.resolve(opd_jax.load_config(options.config, overrides))

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    devices = slices.of_shape(options.topology)[: options.chips]
    limit = devices[0].device_memory_bytes_limit
    job = layout.job_on(devices, settings, settings.data.max_prompt_tokens, limit)
    settings = layout.choose(settings, job)
    programs = lowering.programs(settings, job, devices)
    sizes = [(lowering.account(p.lowered).bytes_per_chip, p.bytes_beside) for p in programs]
    needed = max(own + beside if own else math.inf for own, beside in sizes)
    print(
        f"{options.config} on {len(devices)} x {devices[0].device_kind}, "
        f"{layout.overrides(settings, job)}: "
        + (f"{needed / 1e9:.1f} GB a chip at the peak" if needed < math.inf else "out of memory")
    )


if __name__ == "__main__":
    main()
