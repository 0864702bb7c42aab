"""A mixer is the part of a layer in which positions meet: attention, or Gated DeltaNet.

The decoder and the sampler know a mixer only by the interface here, and its state not at all.
Arrays that it keeps have its heads on the axis after their rows, and are split as those are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from opd_jax.models.layers import Inputs
from opd_jax.ops import backends
from opd_jax.types import IfNeeded


class Sequences(NamedTuple):
    """These are whole packs, or prompts with a row each."""

    positions_BS: jax.Array
    # As in `Packed`, and None for prompts.
    last_BS: IfNeeded
    # The places after which decoding may go on, and -1 for an empty text. None if it will not.
    ends_BJ: IfNeeded


@dataclasses.dataclass(frozen=True)
class Room:
    """These are the sampler's sizes on one shard of rows."""

    slots: int
    # The pages that the slots share, and the positions in one.
    pages: int
    page: int
    # Of a prompt and a response at their longest.
    positions: int
    draft_tokens: int
    # Of the keys and the values.
    dtype: jnp.dtype
    kernel: str

    @property
    def longest(self) -> int:
        """This is the most pages that one slot needs."""
        return -(-self.positions // self.page)

    def page_for(self, positions: int) -> int:
        """Returns the size of a page for a cache that has at most so many positions a slot."""
        return min(self.page, backends.SIZES["tpu"].page(positions))


class Cursors(NamedTuple):
    """Each lane of a pass runs one token. Several lanes of a slot continue one response."""

    # Counted on its own shard.
    slot_B: jax.Array
    # The slot's share of the pages, in order.
    pages_BJ: jax.Array
    # With the new token, or 0 for an idle lane.
    lengths_B: jax.Array


class Arrivals(NamedTuple):
    """This says which slots of the Z shards get a text, and where that is among some sequences."""

    is_new_ZB: jax.Array
    sequence_ZB: jax.Array
    # The index of its end among that sequence's `ends_BJ`.
    end_ZB: jax.Array
    # Its positions. The first so many are its prompt's, and each part has a start of its own.
    count_ZB: jax.Array
    prompt_length_ZB: jax.Array
    prompt_start_ZB: jax.Array
    response_start_ZB: jax.Array


class Mixer(Protocol):
    """Only `inputs`, `prefill` and `decode` need one layer's weights. A stack does the rest."""

    def inputs(self) -> Inputs:
        """Lists the projections of the layer's input, whose results the next two methods take."""

    def prefill(self, projected: list[jax.Array], place: Any) -> tuple[jax.Array, Any]:
        """Mixes whole sequences. Beside the output, it returns what `insert` needs."""

    def decode(self, projected: list[jax.Array], place: Any, state: Any) -> tuple[jax.Array, Any]:
        """Mixes one token in each lane, and returns the output and the new state."""

    def in_sequences(self, sequences: Sequences) -> Any:
        """Returns the `place` for `prefill`, which all layers of a kind share."""

    def in_lanes(self, room: Room, state: Any, lanes: Cursors) -> Any:
        """Returns the `place` for `decode`, which they share too."""

    def init_state(self, room: Room) -> Any:
        """Returns one layer's state for all slots."""

    def insert(
        self, room: Room, states: list[Any], kept_L: Any, new: Arrivals, owners: Sequence[jax.Array]
    ) -> list[Any]:
        """Gives the new slots their state in all layers. `owners` is each page's slot and place."""
