"""This is the gated delta rule. Each value head has a float32 matrix H, and at each position

    H <- exp(g) H;   u = rate (v - H'k);   H <- H + k u';   o = H'q.

A pack is a tree, since all responses to a prompt continue from the state at its end. It is
computed a chunk at a time, in products. Within a chunk, each correction u depends on those of its
ancestors there, which is a triangular system. From before the chunk, a position takes one of two
states: that of the position just before, or that at the end of its prompt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.ops import backends, chunks

_EXACT = jax.lax.Precision.HIGHEST


class Terms(NamedTuple):
    """These are [positions or slots, N, ...], for N key heads with G value heads each."""

    queries_K: jax.Array
    keys_K: jax.Array
    values_GV: jax.Array
    log_decay_G: jax.Array
    rate_G: jax.Array


def step(terms: Terms, matrix_GKV: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one position's output and the new matrix."""
    queries_1K1, keys_1K1 = (x.astype(jnp.float32)[..., None, :, None] for x in terms[:2])
    decayed_GKV = matrix_GKV * jnp.exp(terms.log_decay_G)[..., None, None]
    # Both from the old matrix, so that they are one reading of it.
    recalled_GV, mixed_GV = ((decayed_GKV * x).sum(-2) for x in (keys_1K1, queries_1K1))
    correction_GV = terms.rate_G[..., None] * (terms.values_GV - recalled_GV)
    mixed_GV += (queries_1K1 * keys_1K1).sum(-2) * correction_GV
    new_GKV = decayed_GKV + keys_1K1 * correction_GV[..., None, :]
    return mixed_GV.astype(terms.values_GV.dtype), new_GKV


def earlier(positions_BS: jax.Array, last_BS: jax.Array, count: int) -> jax.Array:
    """Returns where the `count` positions before each are, nearest first, and S for none."""
    index_S, back_J = jnp.arange(last_BS.shape[1]), jnp.arange(1, count + 1)
    # A branch begins where the place before is no ancestor. What lies further back is its prompt.
    branch_BS1 = jax.lax.cummax(index_S * (jnp.roll(last_BS, 1, 1) < index_S), 1)[..., None]
    prompt_BS1 = jax.lax.cummax(index_S * (positions_BS == 0), 1)[..., None]
    near_SJ, position_BSJ = index_S[:, None] - back_J, positions_BS[..., None] - back_J
    found_BSJ = jnp.where(near_SJ >= branch_BS1, near_SJ, prompt_BS1 + position_BSJ)
    return jnp.where(position_BSJ < 0, len(index_S), found_BSJ)


def over_pack(
    terms: Terms, positions_S: jax.Array, last_S: jax.Array, ends_J: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the outputs, [S, N, G, V], and the matrices after the places `ends_J`."""
    length, dtype = len(last_S), terms.values_GV.dtype
    size = min(backends.sizes().delta_chunk, length + -length % 8)

    def split(x_S: jax.Array) -> jax.Array:
        return chunks.padded(x_S, 0, size).reshape(-1, size, *x_S.shape[1:])

    # Below, X counts the chunks, and C and D are places in one, as a query and as a key.
    tree = _Tree.of(split(positions_S), split(last_S))
    queries, keys = (split(x).swapaxes(1, 2) for x in terms[:2])
    values, log_decay, rate = (jnp.moveaxis(split(x), 1, 3) for x in terms[2:])
    is_seen = tree.is_seen_XCD[:, None, None]
    total = jnp.einsum("xcd,xngd->xngc", tree.is_seen_XCD * 1.0, log_decay, precision=_EXACT)
    decay = jnp.exp(jnp.where(is_seen, total[..., None] - total[..., None, :], -jnp.inf))
    of_queries, of_keys = (
        _product("xnck,xndk->xncd", x, keys)[:, :, None] * decay for x in (queries, keys)
    )
    solution = _unit_inverse(jnp.tril(rate[..., None] * of_keys, -1)) * rate[..., None, :]
    # The weights of a chunk's corrections in the two states that it leaves.
    leaves = jnp.einsum("xec,xngcd->xengd", tree.exits_X2C, decay, precision=_EXACT)
    entering = tree.entries_X2C[:, :, None, None] * jnp.exp(total)[:, None]
    passing = jnp.einsum("xec,xfngc->xefng", tree.exits_X2C, entering, precision=_EXACT)
    passing = passing.at[:, 1, 1].add(1 - tree.exits_X2C[:, 1].sum(-1)[:, None, None])

    # The states are two arrays, since a CPU is very slow to sum over an axis of 2.
    @jax.checkpoint
    def of_chunk(
        states: list[jax.Array], chunk: tuple[jax.Array, ...]
    ) -> tuple[list[jax.Array], tuple[jax.Array, jax.Array]]:
        queries, keys, values, of_queries, solution, leaves, entering, passing = chunk
        both, entering = jnp.concatenate([queries, keys], 1), jnp.concatenate([entering] * 2, -1)
        read = [
            _product("nck,ngkv->ngcv", both, state) * share[..., None]
            for state, share in zip(states, entering, strict=True)
        ]
        mixed, recalled = jnp.split(read[0] + read[1], 2, 2)
        corrections = _product("ngcd,ngdv->ngcv", solution, values - recalled)
        mixed += _product("ngcd,ngdv->ngcv", of_queries, corrections)
        new = [
            _product("nck,ngcv->ngkv", keys, weights[..., None] * corrections)
            + shares[0, ..., None, None] * states[0]
            + shares[1, ..., None, None] * states[1]
            for weights, shares in zip(leaves, passing, strict=True)
        ]
        return new, (mixed.astype(dtype), corrections.astype(dtype))

    arrays = queries, keys, values, of_queries.astype(dtype), solution.astype(dtype)
    empty = [jnp.zeros((*values.shape[1:3], keys.shape[-1], values.shape[-1]), jnp.float32)] * 2
    _, results = jax.lax.scan(of_chunk, empty, (*arrays, leaves, entering, passing))
    mixed, corrections = (jax.lax.collapse(jnp.moveaxis(x, 3, 1), 0, 2)[:length] for x in results)
    if ends_J is None:
        return mixed, None
    return mixed, jax.lax.map(lambda end: _matrix_at(terms, corrections, last_S, end), ends_J)


class _Tree(NamedTuple):
    """An axis of 2 is the two states: after a chunk's last place, and at its prompt's end."""

    is_seen_XCD: jax.Array
    # 1 where a place continues from that state.
    entries_X2C: jax.Array
    # 1 at the place whose state it becomes. A chunk may leave the prompt's as it was.
    exits_X2C: jax.Array

    @classmethod
    def of(cls, positions_XC: jax.Array, last_XC: jax.Array) -> "_Tree":
        index_XC = jnp.arange(last_XC.size).reshape(last_XC.shape)
        place_C = jnp.arange(last_XC.shape[1])
        last_XC = jnp.maximum(last_XC, index_XC)
        is_seen_XCD = (place_C <= place_C[:, None]) & (index_XC[..., None] <= last_XC[:, None])
        has_past_XC = positions_XC >= is_seen_XCD.sum(-1)
        goes_on_XC = index_XC <= jnp.roll(last_XC[:, -1:], 1, 0)
        entries = [has_past_XC & goes_on_XC, has_past_XC & ~goes_on_XC]
        # A prompt is seen for as long as its first token. So is its last response, harmlessly.
        first_S = jax.lax.cummax((index_XC * (positions_XC == 0)).ravel())
        is_shared_XC = last_XC == last_XC.ravel()[first_S].reshape(last_XC.shape)
        shared_X1 = jnp.where(is_shared_XC, place_C, -1).max(1, keepdims=True)
        exits = [jnp.broadcast_to(place_C == place_C[-1], last_XC.shape), place_C == shared_X1]
        return cls(is_seen_XCD, *(jnp.stack(x, 1).astype(jnp.float32) for x in (entries, exits)))


def _product(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(formula, left, right.astype(left.dtype), preferred_element_type=jnp.float32)


@jax.custom_jvp
def _unit_inverse(lower_CC: jax.Array) -> jax.Array:
    """Inverts the identity plus a strictly lower matrix, in diagonal blocks that double in size."""
    index_C = jnp.arange(lower_CC.shape[-1])
    apart_CC = index_C[:, None] ^ index_C

    def doubled(level: jax.Array, inverse_CC: jax.Array) -> jax.Array:
        joining_CC = jnp.where(apart_CC >> level == 1, lower_CC, 0)
        return inverse_CC - _between(inverse_CC, joining_CC)

    pairs_CC = jnp.eye(len(index_C)) - jnp.where(apart_CC == 1, lower_CC, 0)
    return jax.lax.fori_loop(1, (len(index_C) - 1).bit_length(), doubled, pairs_CC)


@_unit_inverse.defjvp
def _unit_inverse_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse_CC = _unit_inverse(*primals)
    return inverse_CC, -_between(inverse_CC, *tangents)


def _between(outer_CC: jax.Array, inner_CC: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.matmul(outer_CC, inner_CC, precision=_EXACT), outer_CC, precision=_EXACT)


def _matrix_at(
    terms: Terms, corrections_SNGV: jax.Array, last_S: jax.Array, end: jax.Array
) -> jax.Array:
    """Adds up the corrections of a place and its ancestors, each as it has decayed since."""
    is_seen_S11 = ((jnp.arange(len(last_S)) <= end) & (end <= last_S))[:, None, None]
    own_SNG = jnp.where(is_seen_S11, terms.log_decay_G, 0)
    since_SNG = jax.lax.cumsum(jnp.roll(own_SNG, -1, 0).at[-1].set(0), reverse=True)
    weighted = jnp.where(is_seen_S11, jnp.exp(since_SNG), 0)[..., None] * corrections_SNGV
    return _product("snk,sngv->ngkv", terms.keys_K, weighted)
