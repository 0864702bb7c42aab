"""The sampler is a pool of slots on the devices, each at its own position, fed from a queue.

It works in rounds. Between two, it gives free slots the next rows and all slots their pages. A
round is a fixed number of passes, in which the shards of rows exchange nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.models import decoding
from opd_jax.models.decoder import Decoder
from opd_jax.models.mixer import Room
from opd_jax.ops import backends
from opd_jax.packing import Packing
from opd_jax.sampling import books as bookkeeping
from opd_jax.sampling import pages, prefill
from opd_jax.sampling.books import FINISHED, RUNNING, WAITING, Books, Request, SampleSpec
from opd_jax.sampling.passes import Passes, Progress, Seats
from opd_jax.text.masks import TokenTables
from opd_jax.types import Rows, Sampled

# Names the loop over tokens, in profiles and in the compiled program.
TOKEN_LOOP = "decode"


class Pool(NamedTuple):
    books: Books
    cache: decoding.Cache


class Resuming(NamedTuple):
    """A request's rows may come with tokens, and then one that loses its pages only pauses."""

    # So many of the first prompts are computed at the start, for the rows that have none.
    prompts: int
    packs: Packing


def sample(spec: SampleSpec, model: Decoder, tables: TokenTables, request: Request) -> Sampled:
    """Returns when all the request's rows have stopped."""
    pool = enqueued(empty_pool(spec, model, request), request)
    books, _ = decode(spec, pool, model, tables, request, until=lambda _: jnp.bool(False))
    rows = books.rows(request.prompt_R, tables, spec.sampling)
    return Sampled(rows, books.counts._replace(kept_tokens=books.lengths_R.sum()))


def advance(
    spec: SampleSpec,
    pool: Pool,
    model: Decoder,
    tables: TokenTables,
    request: Request,
    patience: jax.Array,
) -> tuple[Pool, tuple[jax.Array, Rows, jax.Array]]:
    """Adds the request's rows to the pool, and decodes until each has had a slot.

    With `patience`, it also makes so many passes and waits for a row to stop, while any is running.
    Beside the pool, it returns the rows' status, the rows, and the passes. A row of an earlier
    request that has lost its pages is left `WAITING`, since its prompt is gone.
    """
    pool = enqueued(pool, request)

    def is_done(books: Books) -> jax.Array:
        start, own, least = sharding.everywhere((pool.books, request, patience))
        has_news = ((books.status_R == FINISHED) & (start.status_R != FINISHED)).any()
        is_late = books.counts.passes - start.counts.passes >= least
        return is_late & (has_news | (least == 0)) & ~_is_waiting(books, own).any()

    books, _ = after = decode(spec, pool, model, tables, request, is_done)
    return after, (
        books.status_R,
        books.rows(request.prompt_R, tables, spec.sampling),
        books.counts.passes,
    )


def empty_pool(spec: SampleSpec, model: Decoder, request: Request) -> Pool:
    """Returns a pool for requests of this one's shapes."""
    with sharding.for_decoding(spec.sampling.tensor):
        room = _room(spec, model, request)
        books = bookkeeping.empty(spec, request, room)
        cache = decoding.empty_cache(model, room)
    return _placed(Pool(books, cache))


def enqueued(pool: Pool, request: Request) -> Pool:
    return pool._replace(books=bookkeeping.enqueued(*sharding.everywhere((pool.books, request))))


def _room(spec: SampleSpec, model: Decoder, request: Request) -> Room:
    kernel = backends.for_pages(spec.backend.dtype, spec.int8_cache, model.architecture.head_width)
    platform = "tpu" if kernel == "tpu" else spec.backend.platform
    dtype = jnp.dtype(jnp.int8) if spec.int8_cache else spec.backend.dtype
    rows, width = len(request.prompt_R), request.prompts.ids_PS.shape[1]
    shards = sharding.row_shards()
    return pages.room_for(spec.sampling, rows, width, shards, platform, dtype, kernel)


def _placed(pool: Pool) -> Pool:
    """Whatever passes between the training and the decoding mesh has to be placed on the other."""
    cache = jax.tree.map(lambda x: sharding.constrain(x, "whole_rows"), pool.cache)
    return Pool(sharding.everywhere(pool.books), cache)


def _is_waiting(books: Books, request: Request) -> jax.Array:
    return (books.status_R == WAITING) & (request.prompt_R >= 0)


@jax.named_scope("rollout")
def decode(
    spec: SampleSpec,
    pool: Pool,
    model: Decoder,
    tables: TokenTables,
    request: Request,
    until: Callable[[Books], jax.Array],
    resuming: Resuming | None = None,
) -> Pool:
    """Makes rounds until no row is left, or the condition holds on the decoding mesh."""
    dtype, mesh = spec.backend.dtype, jax.sharding.get_abstract_mesh()
    computed = resuming.prompts if resuming else len(request.prompts.lengths_P)
    prompts = jax.tree.map(lambda x_P: x_P[:computed], request.prompts)
    prompts_LP, embeddings = model.prefill(prompts, dtype), decoding.gathered_tables(model, dtype)
    with sharding.for_decoding(spec.sampling.tensor):
        tables, request, prompts = sharding.everywhere((tables, request, prompts))
        prompts_LP = jax.tree.map(
            lambda x: sharding.constrain(x, None, "rows", "heads"), prompts_LP
        )
        room = _room(spec, model, request)
        scales = decoding.int8_scales(model, room, prompts_LP, prompts.lengths_P)
        decoder = decoding.TokenDecoder(model, embeddings, tables.is_token_V, dtype, room, scales)
        packs = resuming and resuming.packs
        loop = _Loop(
            request,
            prefill.Prefill(
                model,
                mesh,
                dtype,
                room,
                request,
                prefill.for_copying(prompts_LP, scales),
                computed,
                scales,
                packs,
            ),
            Passes(spec, room, decoder, tables, request.cap, len(request.prompt_R)),
            until,
        )
        # The last responses move to fewer slots, where an idle one costs as much as a busy one.
        widths = (
            [room.slots] if resuming else backends.sizes().slot_counts(room.slots, spec.sampling)
        )
        pool = _placed(pool)
        for slots, fewer in zip(widths, (*widths[1:], 0), strict=True):
            has_work = functools.partial(loop.has_work, fewer)
            pool = jax.lax.while_loop(has_work, functools.partial(loop.round, slots), pool)
    return _placed(pool)


@dataclasses.dataclass(frozen=True)
class _Loop:
    request: Request
    prefill: prefill.Prefill
    passes: Passes
    until: Callable[[Books], jax.Array]

    def has_work(self, fewer_slots: int, pool: Pool) -> jax.Array:
        books = pool.books
        left = (_is_waiting(books, self.request) | (books.status_R == RUNNING)).sum()
        return ~self.until(books) & (left > 0) & (jnp.maximum(left, books.pace) > fewer_slots)

    def round(self, slots: int, pool: Pool) -> Pool:
        """Runs the model on so many slots of each shard, among which are all the busy ones."""
        spec, room, pauses = self.passes.spec, self.passes.room, self.prefill.packs is not None
        is_waiting_R = _is_waiting(pool.books, self.request)
        books, is_new_ZB = sharding.everywhere(
            bookkeeping.scheduled(spec, room, pool.books, is_waiting_R, pauses)
        )
        cache, count = self.prefill(pool.cache, books, is_new_ZB), len(books.status_R)
        row_ZB = books.row_ZB
        pages_ZBJ = jax.vmap(functools.partial(pages.of_slots, room))(books.owners_Z)
        slot_ZB = jnp.indices(row_ZB.shape)[1]
        if slots < room.slots:
            slot_ZB = jnp.argsort(row_ZB == count)[:, :slots]
            chosen = jnp.arange(len(row_ZB))[:, None], slot_ZB
            row_ZB, pages_ZBJ = row_ZB[chosen], pages_ZBJ[chosen]

        row_B, slot_B, pages_BJ = sharding.everywhere(
            [jax.lax.collapse(x_ZB, 0, 2) for x_ZB in (row_ZB, slot_ZB, pages_ZBJ)]
        )
        length_B = books.lengths_R.at[row_B].get(mode="fill", fill_value=0)
        of_rows = jax.tree.map(
            lambda x_R: x_R[row_B], (books.key_R2, books.prompt_length_R, books.group_R)
        )
        seats, progress = jax.tree.map(
            lambda x: sharding.constrain(x, "rows"),
            (
                Seats(row_B, slot_B, of_rows[0], of_rows[1], pages_BJ, of_rows[2]),
                Progress(books.before(row_B, length_B), length_B, row_B < count),
            ),
        )
        with jax.named_scope(TOKEN_LOOP):
            (cache, progress), drawn = jax.lax.scan(
                lambda carry, _: self.passes(seats, books.guesses, *carry),
                (cache, progress),
                length=backends.sizes().passes_a_round,
            )
        progress, drawn = sharding.everywhere((progress, drawn))
        books = bookkeeping.recorded(
            spec, books, drawn, row_B, progress.length_B, progress.is_running_B
        )
        return Pool(sharding.everywhere(books), cache)
