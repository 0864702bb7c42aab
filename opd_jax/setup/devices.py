"""A command takes the devices for a while, and puts frozen models on them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import child_process, compiling, hosts, sharding, storage
from opd_jax.config import schema
from opd_jax.models import importing, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.models.pair import Member, Pair
from opd_jax.ops.backends import Backend
from opd_jax.planning import layout, memory
from opd_jax.sampling.generator import WRITING_STREAM, Generator
from opd_jax.text import masks
from opd_jax.tracking import console

# Takes prompts, the width to pad them to, and the first one's number. Returns `Rows.responses`.
Respond = Callable[[Sequence[Sequence[int]], int, int], list[tuple[list[int], bool]]]


@contextlib.contextmanager
def session(workdir: Path) -> Iterator[None]:
    """Joins the hosts, shows the log, caches programs, and explains a lack of memory or disk."""
    child_process.refuse_command_on_import()
    with (
        hosts.together(),
        console.messages(),
        compiling.keeping_programs(),
        memory.explaining_exhaustion(),
        # Innermost, since TensorStore calls a full disk RESOURCE_EXHAUSTED too.
        storage.explaining_full_disk(workdir),
    ):
        compiling.use_persistent_cache()
        yield


def open_mesh(settings: schema.Mesh, precision: schema.Precision) -> tuple[Mesh, Backend]:
    mesh = sharding.make_mesh(settings, jax.devices())
    return mesh, Backend.of(mesh, precision, settings.attention)


def load(member: Member, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Decoder:
    return importing.load(member.source, member.architecture, mesh, dtype, frozen=True, int8=int8)


@contextlib.contextmanager
def frozen(member: Member, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Iterator[Decoder]:
    """Loads a model, and frees its weights on leaving."""
    model = load(member, mesh, dtype, int8)
    try:
        yield model
    finally:
        weights.free(model)


def own_tables(member: Member, mesh: Mesh) -> masks.TokenTables:
    """Returns tables of its own ids and stop tokens, where a pair's are in the student's ids."""
    tables = masks.build_tables(member.tokens(), member.stop_ids, schema.Mask())
    return sharding.replicate(tables, mesh)


def pair_tables(pair: Pair, mesh: Mesh) -> tuple[masks.TokenTables, masks.TokenTables]:
    """Returns the pair's tables, and those with which the teacher samples."""
    ours = sharding.replicate(pair.tables, mesh)
    return ours, own_tables(pair.teacher, mesh) if ours.translation else ours


def laid_out(
    sampling: schema.Sampling, model: Architecture, mesh: schema.Mesh, precision: schema.Precision
) -> schema.Sampling:
    """Chooses how one model decodes where nothing is trained, and refuses one that cannot fit."""
    devices, backend = open_mesh(mesh, precision)
    tensor = sampling.tensor or layout.decoding_tensor(model, devices, backend.dtype)
    if mesh.check_memory:
        memory.require_sampling_fits(model, devices, tensor, backend.dtype)
    return dataclasses.replace(sampling, tensor=tensor, ignore_stop=False)


@contextlib.contextmanager
def responding(
    member: Member,
    sampling: schema.Sampling,
    seed: int,
    mesh: schema.Mesh,
    precision: schema.Precision,
) -> Iterator[Respond]:
    """Has one model answer prompts, with nothing to train and no second model."""
    sampling = laid_out(sampling, member.architecture, mesh, precision)
    devices, backend = open_mesh(mesh, precision)
    with frozen(member, devices, backend.dtype) as model:
        tables, stream = own_tables(member, devices), (seed, 0, WRITING_STREAM)
        generator = Generator(model, tables, backend, devices, stream)

        def respond(
            prompts: Sequence[Sequence[int]], width: int, first: int
        ) -> list[tuple[list[int], bool]]:
            hosts.stop_if_asked()
            numbers = range(first, first + len(prompts))
            return generator(prompts, sampling, width, numbers).rows.responses()

        yield respond
