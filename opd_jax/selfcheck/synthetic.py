"""The checks' models and prompts are made on the spot, with random weights drawn on the devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.ops.backends import Backend
from opd_jax.sampling.books import Request
from opd_jax.selfcheck import chain
from opd_jax.sources.base import Learner
from opd_jax.step import spec
from opd_jax.step.optimizer import TrainState
from opd_jax.text import masks
from opd_jax.types import Prompts


def one_device() -> Mesh:
    """Each host has its own."""
    return sharding.make_mesh(schema.Mesh(), jax.local_devices()[:1])


def model(
    shape: Architecture, mesh: Mesh, dtype: Any, seed: int, tables: chain.Weights | None = None
) -> Decoder:
    """The weights are the same on any mesh. With `tables`, it is that Markov chain."""
    abstract = weights.abstract(shape, mesh, dtype)

    def make(tables: chain.Weights | None) -> Decoder:
        keys = iter(jax.random.split(jax.random.key(seed), len(jax.tree.leaves(abstract))))

        def one(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
            if "norm" in name:
                return jnp.ones(weight.shape, dtype)
            if tables and name.endswith(("o_proj.weight", "down_proj.weight")):
                return jnp.zeros(weight.shape, dtype)
            if tables and not name.startswith("layers"):
                table_VS = tables.head_VS if name.startswith("lm_head") else tables.embedding_VS
                return jnp.pad(table_VS, [(0, 0), (0, shape.width - table_VS.shape[1])]).astype(
                    dtype
                )
            # Every product keeps the variance, so scores and logits have a deviation near 1.
            most = math.sqrt(3 / weight.shape[-1])
            return jax.random.uniform(next(keys), weight.shape, dtype, -most, most)

        return weights.map_named(one, abstract)

    places = jax.tree.map(lambda weight: weight.sharding, abstract)
    return jax.jit(make, out_shardings=places)(sharding.replicate(tables, mesh))


def tables(vocabulary: int, mesh: Mesh, stops: int = 1) -> masks.TokenTables:
    """The last ids are the stop tokens."""
    stop_ids = range(vocabulary - stops, vocabulary)
    return sharding.replicate(
        masks.build_tables([b"x"] * vocabulary, stop_ids, schema.Mask()), mesh
    )


def request(sampling: schema.Sampling, longest: int) -> Request:
    """The prompts' lengths run from one token to `longest`."""
    ids_PS = np.random.default_rng(0).integers(chain.START_IDS, size=(sampling.prompts, longest))
    prompt_R, sample_R = np.divmod(np.arange(sampling.rows), sampling.group_size)
    stream_RJ = np.stack(np.broadcast_arrays(0, 1, prompt_R, sample_R), 1)
    arrays = (
        ids_PS,
        np.linspace(longest, 1, sampling.prompts),
        prompt_R,
        stream_RJ,
        np.array(sampling.max_new_tokens),
    )
    whole: list[Any] = [x.astype(np.int32) for x in arrays]
    return Request(Prompts(*whole[:2]), *whole[2:])


def learner(
    settings: schema.Settings, mesh: Mesh, state: TrainState, teacher: Decoder, stops: int = 1
) -> Learner:
    own = spec.of(settings, Backend.of(mesh, settings.precision, settings.mesh.attention))
    shared = tables(state.student.architecture.vocabulary, mesh, stops)
    return Learner(own, mesh, state, {"teacher": teacher}, shared, shared, step=1, rate=1e-6)
