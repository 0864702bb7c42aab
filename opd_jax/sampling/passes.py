"""A pass runs the model once for every slot, and draws the next tokens.

Each shard of rows does so for its own slots, and exchanges nothing with the others.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.models import decoding
from opd_jax.models.mixer import Cursors, Room
from opd_jax.ops import sampling
from opd_jax.ops.distribution import Distribution
from opd_jax.sampling import drafts
from opd_jax.sampling.books import Drawn, SampleSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import IfNeeded


class Seats(NamedTuple):
    """This is what stays the same for each slot during a round."""

    row_B: jax.Array
    # Counted on its own shard.
    slot_B: jax.Array
    key_B2: jax.Array
    prompt_length_B: jax.Array
    pages_BJ: jax.Array
    group_B: IfNeeded


class Progress(NamedTuple):
    # The last token, or with drafting the last few.
    recent_BJ: jax.Array
    length_B: jax.Array
    is_running_B: jax.Array


@dataclasses.dataclass(frozen=True)
class Passes:
    spec: SampleSpec
    room: Room
    decoder: decoding.TokenDecoder
    tables: TokenTables
    cap: jax.Array
    # Stands for no row.
    rows: int

    def __call__(
        self, seats: Seats, guesses: IfNeeded, cache: decoding.Cache, progress: Progress
    ) -> tuple[tuple[decoding.Cache, Progress], Drawn]:
        at_seats, at = seats, progress
        if guesses is not None:
            lanes, ids_BK, at_seats, at = sharding.by_shard(self._drafted, guesses, self.cap)(
                seats, progress
            )
        lengths_B = (at_seats.prompt_length_B + at.length_B + 1) * at.is_running_B
        logits_BV, cache = self.decoder.decode(
            cache, Cursors(at_seats.slot_B, at_seats.pages_BJ, lengths_B), at.recent_BJ[:, -1]
        )
        draw = self._draw(at_seats.key_B2, at.length_B, logits_BV)
        ids_B = sharding.constrain(draw.ids_B, "rows")
        stops_B = self.tables.is_stop_V[ids_B] & (not self.spec.sampling.ignore_stop)
        goes_on_B = at.is_running_B & ~stops_B & (at.length_B + 1 < self.cap)
        if guesses is None:
            is_kept_B, is_drafted_B = at.is_running_B, None
            progress = Progress(ids_B[:, None], at.length_B + is_kept_B, goes_on_B)
        else:
            progress, is_kept_B = sharding.by_shard(_checked)(
                progress, lanes, ids_BK, ids_B, goes_on_B
            )
            is_drafted_B = is_kept_B & (lanes.depth_B > 0)
        row_B = jnp.where(is_kept_B, at_seats.row_B, self.rows)
        return (cache, progress), Drawn(row_B, at.length_B, draw, is_drafted_B)

    def _drafted(
        self, guesses: jax.Array, cap: jax.Array, seats: Seats, progress: Progress
    ) -> tuple[drafts.Lanes, jax.Array, Seats, Progress]:
        """Returns the lanes, each slot's last token and guesses, and what the lanes are to run."""
        guessed_BK = drafts.guess(
            guesses, seats.group_B, progress.recent_BJ, self.spec.sampling.draft_tokens
        )
        ids_BK = jnp.hstack([progress.recent_BJ[:, -1:], guessed_BK])
        length_BK = progress.length_B[:, None] + jnp.arange(ids_BK.shape[1])
        is_wanted_BK = progress.is_running_B[:, None] & (ids_BK >= 0) & (length_BK < cap)
        pages_BK = (seats.prompt_length_B[:, None] + length_BK) // self.room.page + 1
        lanes = drafts.lanes(pages_BK * is_wanted_BK, self.room.pages)
        place = lanes.slot_B, lanes.depth_B
        at = Progress(ids_BK[place][:, None], length_BK[place], lanes.is_used_B)
        return lanes, ids_BK, jax.tree.map(lambda x_B: x_B[lanes.slot_B], seats), at

    def _draw(
        self, key_B2: jax.Array, position_B: jax.Array, logits_BV: jax.Array
    ) -> sampling.Draw:
        settings, temperature = self.spec.sampling, self.spec.logprob_temperature

        def draw(
            stops_E: jax.Array | None,
            key_B2: jax.Array,
            position_B: jax.Array,
            logits_BV: jax.Array,
        ) -> sampling.Draw:
            drawn = sampling.draw(
                jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(key_B2), position_B),
                logits_BV,
                temperature=settings.temperature,
                top_k=settings.top_k,
                top_p=settings.top_p,
            )
            if temperature == settings.loss_temperature and stops_E is None:
                return drawn
            return drawn._replace(
                logprobs_B=_logprobs(logits_BV / temperature, drawn.ids_B, stops_E)
            )

        # Each device draws for its own slots, so the attempts of top-p need no exchange.
        on_devices = sharding.by_shard(draw, self.tables.merged_stops_E, axis="whole_rows")
        return on_devices(key_B2, position_B, sharding.constrain(logits_BV, "rows", "vocabulary"))


def _checked(
    progress: Progress,
    lanes: drafts.Lanes,
    ids_BK: jax.Array,
    drawn_B: jax.Array,
    goes_on_B: jax.Array,
) -> tuple[Progress, jax.Array]:
    """Keeps each slot's tokens up to the first that was not guessed, and marks their lanes."""
    drawn_BK, goes_on_BK = (
        x_B.at[lanes.lane_BK].get(mode="fill", fill_value=0) for x_B in (drawn_B, goes_on_B)
    )
    is_true_BK = (
        goes_on_BK[:, :-1]
        & (drawn_BK[:, :-1] == ids_BK[:, 1:])
        & (lanes.lane_BK[:, 1:] < len(drawn_B))
    )
    last_B1 = jnp.where(is_true_BK, ids_BK.shape[1] - 1, jnp.arange(is_true_BK.shape[1])).min(
        1, keepdims=True
    )
    kept_B = (last_B1[:, 0] + 1) * progress.is_running_B
    recent_BJ = jnp.take_along_axis(
        jnp.hstack([progress.recent_BJ, drawn_BK]), kept_B[:, None] + jnp.arange(drafts.CONTEXT), 1
    )
    is_running_B = jnp.take_along_axis(goes_on_BK, last_B1, 1)[:, 0]
    is_kept_B = lanes.is_used_B & (lanes.depth_B < kept_B[lanes.slot_B])
    return Progress(recent_BJ, progress.length_B + kept_B, is_running_B), is_kept_B


def _logprobs(logits_BV: jax.Array, ids_B: jax.Array, stops_E: jax.Array | None) -> jax.Array:
    """Each of the merged tokens `stops_E` has the probability of them all."""
    model = Distribution.of(logits_BV)
    if stops_E is None:
        return model.at_token(ids_B)
    merged_B = jax.nn.logsumexp(logits_BV[:, stops_E], axis=-1) - model.normaliser_M
    return jnp.where((ids_B[:, None] == stops_E).any(-1), merged_B, model.at_token(ids_B))
