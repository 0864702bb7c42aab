"""Which ids are tokens, which end a response, and which positions carry a loss."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.text import string_matching
from opd_jax.text.vocabulary import Vocabulary


class TokenTables(NamedTuple):
    is_token_V: jax.Array
    is_stop_V: jax.Array
    is_masked_V: jax.Array
    matcher: string_matching.Matcher | None


def build_tables(vocabulary: Vocabulary, stop_ids: Sequence[int], mask: schema.Mask) -> TokenTables:
    ids_V = np.arange(len(vocabulary))
    masked = [token_id for token in mask.tokens for token_id in _ids_of(token, vocabulary)]
    if mask.stop == "mask":
        masked += stop_ids
    return TokenTables(
        is_token_V=jnp.asarray(np.array([token is not None for token in vocabulary])),
        is_stop_V=jnp.asarray(np.isin(ids_V, stop_ids)),
        is_masked_V=jnp.asarray(np.isin(ids_V, masked)),
        matcher=string_matching.build(mask.strings, vocabulary) if mask.strings else None,
    )


def _ids_of(token: str | int, vocabulary: Vocabulary) -> list[int]:
    if isinstance(token, int):
        if not 0 <= token < len(vocabulary) or vocabulary[token] is None:
            raise UserError(
                f"mask.tokens names the id {token}, which is no token. "
                f"Use an id below {len(vocabulary)}, or the token's text."
            )
        return [token]
    wanted = token.encode()
    ids = [token_id for token_id, meaning in enumerate(vocabulary) if meaning == wanted]
    if not ids:
        raise UserError(
            f"mask.tokens names {token!r}, which is not a single token of this vocabulary. "
            "Put it in mask.strings, which matches text however it is split."
        )
    return ids


def within(lengths: jax.Array, cap: int) -> jax.Array:
    """[..., cap]: true at real tokens. Lengths decide, since a pad id may also be the stop id."""
    return jnp.arange(cap) < lengths[..., None]


def loss_mask(tables: TokenTables, ids_PGT: jax.Array, lengths_PG: jax.Array) -> jax.Array:
    cap = ids_PGT.shape[-1]
    ids_RT, real_RT = ids_PGT.reshape(-1, cap), within(lengths_PG.ravel(), cap)
    kept_RT = real_RT & ~tables.is_masked_V[ids_RT]
    if tables.matcher is not None:
        kept_RT &= ~string_matching.overlaps(tables.matcher, ids_RT, real_RT)
    return kept_RT.reshape(ids_PGT.shape)
