"""The books say what each row has written, and which slot and pages it has. All devices keep them.

They change only between two rounds of the sampler.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.mixer import Room
from opd_jax.ops import backends, sampling
from opd_jax.ops.backends import Backend
from opd_jax.sampling import drafts, loops, pages
from opd_jax.sampling.pages import Owners
from opd_jax.text.masks import TokenTables
from opd_jax.types import DecodeCounts, IfNeeded, Prompts, Rows

# What becomes of a row.
EMPTY, WAITING, RUNNING, FINISHED = range(4)


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    backend: Backend
    sampling: schema.Sampling
    # At which the log-probabilities are recorded.
    logprob_temperature: float
    int8_cache: bool
    # Only training follows `sampling.stop_loops`.
    stops_loops: bool

    @property
    def tokens_a_round(self) -> int:
        """This is the most that one row can gain."""
        return backends.sizes().passes_a_round * (1 + self.sampling.draft_tokens)


class Request(NamedTuple):
    """A token's randomness comes from its row's stream and its position, never from its slot."""

    prompts: Prompts
    # The prompt that each row continues, or -1 for no new row.
    prompt_R: jax.Array
    # A seed, and then the numbers that are folded into its key.
    stream_RJ: jax.Array
    # At most `max_new_tokens`. As an array, it can grow without compiling anything.
    cap: jax.Array


class Books(NamedTuple):
    """Z counts the shards of rows."""

    status_R: jax.Array
    key_R2: jax.Array
    # Without the prompt's last token, which is the first that a slot reads.
    prompt_length_R: jax.Array
    # The prompt's last token, or with drafting its last few.
    prompt_end_RJ: jax.Array
    lengths_R: jax.Array
    ids_RT: jax.Array
    logprobs_RT: jax.Array
    entropy_RT: jax.Array
    # As in `loops.follow`.
    runs_RJ: IfNeeded
    # As in `drafts`.
    group_R: IfNeeded
    guesses: IfNeeded
    # The tokens that a pass of the last round gave the rows that are still running.
    pace: jax.Array
    # The row in each slot. A free slot has R.
    row_ZB: jax.Array
    owners_Z: Owners
    counts: DecodeCounts

    def before(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """Returns the J tokens before these positions of these rows, on a last axis."""
        count, row_1 = self.prompt_end_RJ.shape[1], row[..., None]
        at_J = position[..., None] + jnp.arange(-count, 0)
        return jnp.where(at_J < 0, self.prompt_end_RJ[row_1, at_J], self.ids_RT[row_1, at_J])

    def rows(self, prompt_R: jax.Array, tables: TokenTables, settings: schema.Sampling) -> Rows:
        last_R = self.ids_RT[jnp.arange(len(prompt_R)), self.lengths_R - 1]
        # A row that started again, or was cut back to its loop, has left more behind.
        real_RT = jnp.arange(settings.max_new_tokens) < self.lengths_R[:, None]
        ids_RT, logprobs_RT, entropy_RT = (
            jnp.where(real_RT, x, 0) for x in (self.ids_RT, self.logprobs_RT, self.entropy_RT)
        )
        truncated_R = ~tables.is_stop_V[last_R] | settings.ignore_stop
        return Rows(prompt_R.clip(0), ids_RT, self.lengths_R, truncated_R, logprobs_RT, entropy_RT)


class Drawn(NamedTuple):
    """A round's passes give one token for each lane, [K, B]. One that is not kept has the row R."""

    row: jax.Array
    position: jax.Array
    draw: sampling.Draw
    # Whether it is kept, and followed a guess.
    is_drafted: IfNeeded


def empty(spec: SampleSpec, request: Request, room: Room) -> Books:
    count, cap, shards = len(request.prompt_R), spec.sampling.max_new_tokens, sharding.row_shards()
    zeros_R, zeros_RT = jnp.zeros(count, jnp.int32), jnp.zeros((count, cap), jnp.float32)
    zeros_ZX, has_drafts = jnp.zeros((shards, room.pages), jnp.int32), spec.sampling.draft_tokens
    tokens = count * cap + request.prompts.ids_PS.size
    return Books(
        status_R=zeros_R + EMPTY,
        key_R2=jax.random.key_data(jax.vmap(jax.random.key)(zeros_R)),
        prompt_length_R=zeros_R,
        prompt_end_RJ=jnp.zeros((count, drafts.CONTEXT if has_drafts else 1), jnp.int32),
        lengths_R=zeros_R,
        ids_RT=zeros_RT.astype(jnp.int32),
        logprobs_RT=zeros_RT,
        entropy_RT=zeros_RT,
        runs_RJ=jnp.zeros((count, len(loops.periods(cap))), jnp.int32)
        if spec.stops_loops
        else None,
        group_R=zeros_R.astype(jnp.uint32) if has_drafts else None,
        guesses=drafts.empty_table(tokens) if has_drafts else None,
        pace=jnp.int32(0),
        row_ZB=jnp.full((shards, room.slots), count, jnp.int32),
        owners_Z=Owners(zeros_ZX + room.slots, zeros_ZX),
        counts=DecodeCounts(*jnp.zeros(len(DecodeCounts._fields), jnp.int32)),
    )


def enqueued(books: Books, request: Request) -> Books:
    def key(stream_J: jax.Array) -> jax.Array:
        return jax.random.key_data(
            functools.reduce(jax.random.fold_in, stream_J[1:], jax.random.key(stream_J[0]))
        )

    (ids_PS, lengths_P), prompt_R = request.prompts, request.prompt_R
    is_new_R, back_J = prompt_R >= 0, jnp.arange(-books.prompt_end_RJ.shape[1], 0)
    length_R = lengths_P[prompt_R].clip(1)
    end_RJ = ids_PS[prompt_R[:, None], (length_R[:, None] + back_J).clip(0)]
    if books.guesses is not None:
        group_P, index_S = drafts.group_of(ids_PS), jnp.arange(ids_PS.shape[1])
        context_PSJ = ids_PS[:, (index_S[:, None] + back_J).clip(0)]
        is_real_PS = index_S < lengths_P[:, None]
        books = books._replace(
            group_R=jnp.where(is_new_R, group_P[prompt_R], books.group_R),
            guesses=drafts.learnt(books.guesses, group_P[:, None], context_PSJ, ids_PS, is_real_PS),
        )
    return books._replace(
        status_R=jnp.where(is_new_R, WAITING, books.status_R),
        key_R2=jnp.where(is_new_R[:, None], jax.vmap(key)(request.stream_RJ), books.key_R2),
        prompt_length_R=jnp.where(is_new_R, length_R - 1, books.prompt_length_R),
        prompt_end_RJ=jnp.where(is_new_R[:, None], end_RJ, books.prompt_end_RJ),
        lengths_R=jnp.where(is_new_R, 0, books.lengths_R),
    )


def scheduled(
    spec: SampleSpec, room: Room, books: Books, is_waiting_R: jax.Array, pauses: bool
) -> tuple[Books, jax.Array]:
    """Fills the free slots and finds pages for a round. It also says which slots are new.

    A row that loses its pages starts again, or with `pauses` keeps what it has written.
    """
    count, cap = len(books.status_R), spec.sampling.max_new_tokens
    (queue_R,) = jnp.nonzero(is_waiting_R, size=count, fill_value=count)
    is_new_ZB = books.row_ZB == count
    # The shards take turns. Another begins in each round, since one may have no pages left.
    shift = books.counts.passes // backends.sizes().passes_a_round
    is_new_BZ = jnp.roll(is_new_ZB, shift, 0).T
    turn_ZB = jnp.roll((jnp.cumsum(is_new_BZ) - 1).reshape(is_new_BZ.shape).T, -shift, 0)
    row_ZB = jnp.where(
        is_new_ZB, queue_R.at[turn_ZB].get(mode="fill", fill_value=count), books.row_ZB
    )
    length_ZB = books.lengths_R[row_ZB]
    tokens_ZB = books.prompt_length_R[row_ZB] + jnp.minimum(length_ZB + spec.tokens_a_round, cap)
    owners_Z, has_room_ZB = jax.vmap(functools.partial(pages.allocate, room))(
        books.owners_Z, is_new_ZB, tokens_ZB * (row_ZB < count), length_ZB
    )
    books = books._replace(
        status_R=books.status_R.at[row_ZB].set(
            jnp.where(has_room_ZB, RUNNING, WAITING), mode="drop"
        ),
        lengths_R=books.lengths_R.at[row_ZB].set(length_ZB * (has_room_ZB | pauses), mode="drop"),
        row_ZB=jnp.where(has_room_ZB, row_ZB, count),
        owners_Z=owners_Z,
    )
    return books, is_new_ZB & has_room_ZB


def recorded(
    spec: SampleSpec,
    books: Books,
    drawn: Drawn,
    row_B: jax.Array,
    end_B: jax.Array,
    is_running_B: jax.Array,
) -> Books:
    """Adds a round's tokens, after which its slots' rows have the lengths `end_B`."""
    count, places, passes = len(books.status_R), (drawn.row, drawn.position), len(drawn.row)
    start_B = books.lengths_R[row_B]
    books = books._replace(
        ids_RT=books.ids_RT.at[places].set(drawn.draw.ids_B, mode="drop"),
        logprobs_RT=books.logprobs_RT.at[places].set(drawn.draw.logprobs_B, mode="drop"),
        entropy_RT=books.entropy_RT.at[places].set(drawn.draw.entropy_B, mode="drop"),
    )
    if books.guesses is not None:
        seen = books.group_R[drawn.row], books.before(*places), drawn.draw.ids_B, drawn.row < count
        counts = books.counts.plus(DecodeCounts(drafted_tokens=drawn.is_drafted.sum()))
        books = books._replace(guesses=drafts.learnt(books.guesses, *seen), counts=counts)
    if books.runs_RJ is not None:
        at_BW = start_B[:, None] + jnp.arange(-books.runs_RJ.shape[1], spec.tokens_a_round)
        window_BW = jnp.where(at_BW < 0, -1, books.ids_RT[row_B[:, None], at_BW])
        runs_BJ, last_B = loops.follow(books.runs_RJ[row_B], window_BW, end_B - start_B)
        end_B = jnp.where(last_B, start_B + last_B, end_B)
        is_running_B = is_running_B & (last_B == 0)
        books = books._replace(runs_RJ=books.runs_RJ.at[row_B].set(runs_BJ, mode="drop"))
    status_R = books.status_R.at[row_B].set(jnp.where(is_running_B, RUNNING, FINISHED), mode="drop")
    return books._replace(
        status_R=status_R,
        pace=((end_B - start_B) * is_running_B).sum() // passes,
        lengths_R=books.lengths_R.at[row_B].set(end_B, mode="drop"),
        row_ZB=jnp.where(jnp.append(status_R, EMPTY)[books.row_ZB] == RUNNING, books.row_ZB, count),
        counts=books.counts.plus(DecodeCounts(passes, passes * len(row_B))),
    )
