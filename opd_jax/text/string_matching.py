"""Finds strings in token sequences on device, however the tokens split them.

A byte automaton for the strings is run once over every token's bytes, on the host. On device a
whole token is then one table look-up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.text.vocabulary import Vocabulary

_NO_MATCH = np.iinfo(np.int16).max


class Matcher(NamedTuple):
    """Holds tables of [state, V]. A state is the longest start of a string that ends the text."""

    next_state: jax.Array
    # Where the earliest match that ends inside the token starts, in bytes from the token's start.
    match_start: jax.Array
    byte_lengths_V: jax.Array


def build(strings: Sequence[str], vocabulary: Vocabulary) -> Matcher:
    step, longest_match = _byte_automaton([string.encode() for string in strings])
    lengths_V = np.array([len(token or b"") for token in vocabulary], np.int32)
    starts_V = np.cumsum(lengths_V) - lengths_V
    all_bytes = np.frombuffer(b"".join(token or b"" for token in vocabulary), np.uint8)

    state = np.repeat(np.arange(len(step), dtype=np.int16)[:, None], len(vocabulary), axis=1)
    match_start = np.full_like(state, _NO_MATCH)
    for offset in range(lengths_V.max()):
        unread = np.flatnonzero(lengths_V > offset)
        state[:, unread] = step[state[:, unread], all_bytes[starts_V[unread] + offset]]
        matched = longest_match[state[:, unread]]
        start = np.where(matched > 0, offset + 1 - matched, _NO_MATCH)
        match_start[:, unread] = np.minimum(match_start[:, unread], start)
    return Matcher(jnp.asarray(state), jnp.asarray(match_start), jnp.asarray(lengths_V))


def _byte_automaton(patterns: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns transitions [state, byte], and the length of the longest pattern each state ends."""
    states = sorted(
        {p[:end] for p in patterns for end in range(len(p) + 1)}, key=lambda s: (len(s), s)
    )
    number = {state: index for index, state in enumerate(states)}
    step = np.zeros((len(states), 256), np.int16)
    for state in states:
        for byte in set(b"".join(patterns)):
            text = state + bytes([byte])
            endings = (text[start:] for start in range(len(text) + 1))
            step[number[state], byte] = next(number[e] for e in endings if e in number)
    longest = [max((len(p) for p in patterns if s.endswith(p)), default=0) for s in states]
    return step, np.array(longest, np.int16)


def overlaps(matcher: Matcher, ids_RT: jax.Array, real_RT: jax.Array) -> jax.Array:
    """Marks tokens that hold a byte of a match. Padding, where `real_RT` is false, ends none."""

    def read_token(state_R: jax.Array, ids_R: jax.Array) -> tuple[jax.Array, jax.Array]:
        return matcher.next_state[state_R, ids_R], matcher.match_start[state_R, ids_R]

    _, match_start_TR = jax.lax.scan(read_token, jnp.zeros(len(ids_RT), jnp.int16), ids_RT.T)
    lengths_RT = matcher.byte_lengths_V[ids_RT]
    ends_RT = jnp.cumsum(lengths_RT, axis=1)
    starts_RT = jnp.where(
        real_RT & (match_start_TR.T != _NO_MATCH),
        ends_RT - lengths_RT + match_start_TR.T,
        jnp.iinfo(jnp.int32).max,
    )
    # A token overlaps a match that ends in it or after it, if the match starts before its end.
    return jax.lax.cummin(starts_RT, axis=1, reverse=True) < ends_RT
