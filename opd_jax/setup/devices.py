"""Puts one model on the devices for a while, to sample or to score with."""

import contextlib
from collections.abc import Iterator

import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import importing, weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.pair import Member
from opd_jax.text import masks, vocabulary


@contextlib.contextmanager
def frozen(member: Member, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Iterator[Decoder]:
    """Its weights are freed on leaving."""
    model = importing.load(member.source, member.architecture, mesh, dtype, frozen=True, int8=int8)
    try:
        yield model
    finally:
        weights.free(model)


def own_tables(member: Member, mesh: Mesh) -> masks.TokenTables:
    """In its own ids and with its own stop tokens, where a pair's are in the student's ids."""
    tokens = vocabulary.token_bytes(member.chat.tokenizer)
    return sharding.replicate(masks.build_tables(tokens, member.stop_ids, schema.Mask()), mesh)
