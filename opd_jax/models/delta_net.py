"""This is the Gated DeltaNet mixer, whose state does not grow with the text.

A short convolution comes before the recurrence of `ops/delta_rule.py`. Everything is grouped by
key head, with the G value heads that share it, so that devices split the heads with no exchange.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models.architecture import Architecture, DeltaSizes
from opd_jax.models.layers import Declare, Inputs, Linear, RMSNorm
from opd_jax.models.mixer import Arrivals, Cursors, Room, Sequences
from opd_jax.ops import delta_rule

_LENGTH_EPSILON = 1e-6


class Memory(NamedTuple):
    """A state is [slots, N, ...] on each device, and what a prefill keeps [B, N, ends, ...]."""

    matrix_GKV: jax.Array
    # The convolution's last inputs, the latest first.
    recent_JC: jax.Array


class _Ancestry(NamedTuple):
    last_BS: jax.Array
    positions_BS: jax.Array
    # Where the positions before each are, the nearest first. The length stands for none.
    earlier_BSJ: jax.Array
    ends_BJ: jax.Array | None


class _Token(NamedTuple):
    """These are [B, T, N, ...]. The channels C are a head's query, key and values."""

    channels_C: jax.Array
    log_decay_G: jax.Array
    rate_G: jax.Array


class DeltaNet(nnx.Module):
    """It is a `Mixer`."""

    def __init__(self, declare: Declare, model: Architecture) -> None:
        assert model.delta
        self.sizes = sizes = model.delta
        channels, values = sum(sizes.channels), sizes.channels[2]
        self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a = (
            Linear(declare, (width, model.width), ("heads", "width"))
            for width in (channels, values, sizes.value_heads, sizes.value_heads)
        )
        self.conv1d = Linear(declare, (channels, 1, sizes.taps), (None, None, None))
        self.dt_bias, self.A_log = (declare((sizes.value_heads,), (None,)) for _ in range(2))
        self.norm = RMSNorm(declare, sizes.value_width, model.norm_epsilon, offset=0.0)
        self.out_proj = Linear(declare, (model.width, values), ("width", "heads"))

    def inputs(self) -> Inputs:
        channels, heads = self.sizes.channels, (self.sizes.value_heads,)
        return [
            (self.in_proj_qkv, channels),
            (self.in_proj_z, channels[2:]),
            (self.in_proj_b, heads),
            (self.in_proj_a, heads),
        ]

    def in_sequences(self, sequences: Sequences) -> _Ancestry:
        positions_BS, last_BS, ends_BJ = sequences
        length = positions_BS.shape[1]
        last_BS = jnp.full_like(positions_BS, length - 1) if last_BS is None else last_BS
        earlier_BSJ = delta_rule.earlier(positions_BS, last_BS, self.sizes.taps - 1)
        return _Ancestry(last_BS, positions_BS, earlier_BSJ, ends_BJ)

    def prefill(self, projected: list[jax.Array], place: _Ancestry) -> tuple[jax.Array, Any]:
        return self._mixed(_prefill, projected, place, None, jax.P)

    def in_lanes(self, room: Room, state: Memory, lanes: Cursors) -> jax.Array | None:
        """Returns each lane's slot, or None if all slots run in their order."""
        assert not room.draft_tokens, "A guess that is rejected would have moved the state."
        return None if len(lanes.slot_B) == room.slots * sharding.row_shards() else lanes.slot_B

    def decode(
        self, projected: list[jax.Array], place: jax.Array | None, state: Memory
    ) -> tuple[jax.Array, Memory]:
        return self._mixed(_decode, projected, place, state, lambda *_: jax.P(sharding.AXES))

    def init_state(self, room: Room) -> Memory:
        own, pool = self.sizes, functools.partial(sharding.pool, room.slots, self.sizes.key_heads)
        return Memory(
            pool((own.value_heads // own.key_heads, own.key_width, own.value_width), jnp.float32),
            pool((own.taps - 1, sum(own.channels) // own.key_heads), jnp.float32),
        )

    def insert(
        self,
        room: Room,
        states: list[Memory],
        kept_L: Memory,
        new: Arrivals,
        owners: Sequence[jax.Array],
    ) -> list[Memory]:
        def on_device(states: list[Memory], kept_L: Memory, new: Arrivals) -> list[Memory]:
            (slot_J,) = jnp.nonzero(new.is_new_ZB[0], size=room.slots)

            def copy(turn: jax.Array, states: list[Memory]) -> list[Memory]:
                slot = slot_J[turn]
                sequence, end = new.sequence_ZB[0, slot], new.end_ZB[0, slot]
                own_L = jax.tree.map(lambda x: x[:, sequence][:, :, end], kept_L)
                return [
                    Memory(*(x.at[slot].set(y[layer]) for x, y in zip(state, own_L, strict=True)))
                    for layer, state in enumerate(states)
                ]

            return jax.lax.fori_loop(0, new.is_new_ZB.sum(), copy, states)

        return sharding.into_pools(on_device, self.sizes.key_heads)(states, kept_L, new)

    def _mixed(
        self,
        mix: Callable[..., Any],
        projected: list[jax.Array],
        place: Any,
        state: Memory | None,
        state_spec: Callable[..., jax.P],
    ) -> tuple[jax.Array, Any]:
        sizes, (*parts, gate, rate, decay) = self.sizes, projected

        def by_head(*parts_O: jax.Array) -> jax.Array:
            return jnp.concatenate(
                [x.reshape(*x.shape[:-1], sizes.key_heads, -1) for x in parts_O], -1
            )

        speed_G = jnp.exp(self.A_log[...].astype(jnp.float32))
        token = _Token(
            by_head(*parts),
            by_head(-speed_G * jax.nn.softplus(decay.astype(jnp.float32) + self.dt_bias[...])),
            by_head(jax.nn.sigmoid(rate.astype(jnp.float32))),
        )
        # The latest position first.
        taps_JO = self.conv1d.matrix(gate.dtype)[:, 0, ::-1].T
        # Cut up whole on each device, or the devices would trade the parts for every token.
        taps = sharding.everywhere(jax.lax.split(taps_JO, sizes.channels, 1))
        taps_JNC = by_head(*taps).astype(jnp.float32)
        mix = functools.partial(mix, sizes)
        if mesh := sharding.current():
            rows, heads = sharding.partition(mesh, (len(gate), sizes.key_heads), ("rows", "heads"))
            tokens, kept = jax.P(rows, None, heads), state_spec(rows, heads)
            mix = jax.shard_map(
                mix,
                in_specs=(tokens, jax.P(None, heads), jax.P(rows), kept),
                out_specs=(tokens, kept),
                check_vma=False,
            )
        mixed_BTNGV, state = mix(token, taps_JNC, place, state)
        gated_BTO = self.norm(mixed_BTNGV).reshape(gate.shape) * jax.nn.silu(gate)
        return self.out_proj(sharding.constrain(gated_BTO, "rows", None, "heads")), state


def _terms(sizes: DeltaSizes, token: _Token, convolved_C: jax.Array) -> delta_rule.Terms:
    def unit(x_K: jax.Array) -> jax.Array:
        return x_K * jax.lax.rsqrt(jnp.square(x_K).sum(-1, keepdims=True) + _LENGTH_EPSILON)

    width = sizes.key_width
    queries, keys, values = jnp.split(jax.nn.silu(convolved_C), [width, 2 * width], -1)
    values = values.reshape(*token.rate_G.shape, -1)
    rounded = (
        x.astype(token.channels_C.dtype) for x in (unit(queries) * width**-0.5, unit(keys), values)
    )
    return delta_rule.Terms(*rounded, token.log_decay_G, token.rate_G)  # type: ignore[call-arg]


def _prefill(
    sizes: DeltaSizes, token: _Token, taps_JNC: jax.Array, place: _Ancestry, _: None
) -> tuple[jax.Array, Memory | None]:
    @jax.vmap
    def take(x_S: jax.Array, index: jax.Array) -> jax.Array:
        return x_S.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    inputs = token.channels_C
    spanned = [
        inputs,
        *(take(inputs, index_BS) for index_BS in jnp.unstack(place.earlier_BSJ, axis=2)),
    ]
    # As matrices, over which a CPU sums the taps' gradient many times faster.
    convolved = functools.reduce(
        jnp.add,
        (x.reshape(-1, tap.size) * tap.ravel() for x, tap in zip(spanned, taps_JNC, strict=True)),
    ).reshape(inputs.shape)
    mixed, matrices = jax.vmap(delta_rule.over_pack)(
        _terms(sizes, token, convolved), place.positions_BS, place.last_BS, place.ends_BJ
    )
    if place.ends_BJ is None or matrices is None:
        return mixed, None
    ends_BE1 = place.ends_BJ[..., None]
    index_BEJ = jnp.concatenate([ends_BE1, take(place.earlier_BSJ, place.ends_BJ)[..., :-1]], -1)
    recent_BEJNC = take(inputs, jnp.where(ends_BE1 < 0, -1, index_BEJ)).astype(jnp.float32)
    return mixed, Memory(matrices.swapaxes(1, 2), recent_BEJNC.transpose(0, 3, 1, 2, 4))


def _decode(
    sizes: DeltaSizes, token: _Token, taps_JNC: jax.Array, slot_B: jax.Array | None, state: Memory
) -> tuple[jax.Array, Memory]:
    """An idle slot's state goes on changing, and is replaced when the slot gets a text."""
    own = state if slot_B is None else Memory(*(x[slot_B] for x in state))
    token = _Token(*(x_B1[:, 0] for x_B1 in token))
    inputs_BNJC = jnp.concatenate([token.channels_C[:, :, None], own.recent_JC], 2)
    terms = _terms(sizes, token, (inputs_BNJC * taps_JNC.swapaxes(0, 1)).sum(2))
    mixed, matrix = delta_rule.step(terms, own.matrix_GKV)
    own = Memory(matrix, inputs_BNJC[:, :, :-1])
    if slot_B is not None:
        own = Memory(*(x.at[slot_B].set(y) for x, y in zip(state, own, strict=True)))
    return mixed[:, None], own
