"""The sampler is a pool of slots on the devices, each at its own position, fed from a queue.

It works in rounds. Between two, it gives free slots the next rows and all slots their pages. A
round is a fixed number of passes, in which the shards of rows exchange nothing.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import decoding, int8_cache
from opd_jax.models.decoder import Decoder, KVCache
from opd_jax.ops import backends, paged, sampling
from opd_jax.ops.backends import Backend
from opd_jax.ops.distribution import Distribution
from opd_jax.sampling import pages
from opd_jax.sampling.pages import Owners, PoolShape
from opd_jax.text.masks import TokenTables
from opd_jax.types import DecodeCounts, Prompts, Rows, Sampled

# Names the loop over tokens, in profiles and in the compiled program.
TOKEN_LOOP = "decode"
_FOREVER = 2**30
# What becomes of a row.
EMPTY, WAITING, RUNNING, FINISHED = range(4)


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    backend: Backend
    sampling: schema.Sampling
    # At which the log-probabilities are recorded.
    logprob_temperature: float
    int8_cache: bool


class Request(NamedTuple):
    """A token's randomness comes from its row's stream and its position, never from its slot."""

    prompts: Prompts
    # The prompt that each row continues, or -1 for no new row.
    prompt_R: jax.Array
    # A seed, and then the numbers that are folded into its key.
    stream_RJ: jax.Array


class Books(NamedTuple):
    """Every device keeps these for all rows and slots. Z counts the shards of rows."""

    status_R: jax.Array
    key_R2: jax.Array
    # Without the prompt's last token, which is the first that a slot reads.
    prompt_length_R: jax.Array
    first_id_R: jax.Array
    lengths_R: jax.Array
    ids_RT: jax.Array
    logprobs_RT: jax.Array
    entropy_RT: jax.Array
    # The row in each slot. A free slot has R.
    row_ZB: jax.Array
    owners_Z: Owners
    counts: DecodeCounts


class Pool(NamedTuple):
    books: Books
    cache: decoding.Cache


def sample(spec: SampleSpec, model: Decoder, tables: TokenTables, request: Request) -> Sampled:
    """Returns when all the request's rows have stopped."""
    pool = empty_pool(spec, model, request)
    (books, _), (_, *fields, _) = advance(spec, pool, model, tables, request, jnp.int32(_FOREVER))
    rows = Rows(request.prompt_R.clip(0), *fields)
    return Sampled(rows, books.counts._replace(kept_tokens=books.lengths_R.sum()))


def _fields(books: Books, tables: TokenTables, settings: schema.Sampling) -> tuple[jax.Array, ...]:
    """Returns the fields of `Rows` from `ids_RT` to `entropy_RT`."""
    lengths_R = books.lengths_R
    last_R = books.ids_RT[jnp.arange(len(lengths_R)), lengths_R - 1]
    # A row that started again may have left more behind.
    real_RT = jnp.arange(settings.max_new_tokens) < lengths_R[:, None]
    ids_RT, *others = (
        jnp.where(real_RT, x, 0) for x in (books.ids_RT, books.logprobs_RT, books.entropy_RT)
    )
    return ids_RT, lengths_R, ~tables.is_stop_V[last_R] | settings.ignore_stop, *others


def empty_pool(spec: SampleSpec, model: Decoder, request: Request) -> Pool:
    """Returns a pool for requests of this one's shapes."""
    with sharding.for_decoding(spec.sampling.tensor):
        shape, own = _shape(spec, model, request), model.architecture
        books = _empty_books(
            len(request.prompt_R), spec.sampling.max_new_tokens, shape, sharding.row_shards()
        )
        dtype = jnp.dtype(jnp.int8) if spec.int8_cache else spec.backend.dtype
        empty = paged.empty(
            shape.pages, shape.page, own.kv_heads, own.head_width, dtype, _kernel(spec, model)
        )
    return Pool(books, _on_devices([KVCache(empty, empty)] * own.layers))


def _kernel(spec: SampleSpec, model: Decoder) -> str:
    return backends.for_pages(spec.backend.dtype, spec.int8_cache, model.architecture.head_width)


def _shape(spec: SampleSpec, model: Decoder, request: Request) -> PoolShape:
    platform = "tpu" if _kernel(spec, model) == "tpu" else spec.backend.platform
    rows, width = len(request.prompt_R), request.prompts.ids_PS.shape[1]
    return PoolShape.of(spec.sampling, rows, width, sharding.row_shards(), platform)


@jax.named_scope("rollout")
def advance(
    spec: SampleSpec,
    pool: Pool,
    model: Decoder,
    tables: TokenTables,
    request: Request,
    patience: jax.Array,
) -> tuple[Pool, tuple[Any, ...]]:
    """Adds the request's rows to the pool, and decodes until each has had a slot.

    With `patience`, it also makes so many passes and waits for a row to stop, while any is running.
    Beside the pool, it returns the rows' status, their fields, and the passes. A row of an earlier
    request that has lost its pages is left `WAITING`, since its prompt is gone.
    """
    dtype = spec.backend.dtype
    prompts_LP, embeddings = (
        model.prefill(request.prompts, dtype),
        decoding.gathered_tables(model, dtype),
    )
    with sharding.for_decoding(spec.sampling.tensor):
        # Whatever passes between the two meshes has to be placed on the other.
        prompts_LP = jax.tree.map(
            lambda x: sharding.constrain(x, None, "rows", "heads"), prompts_LP
        )
        tables, request, patience = _everywhere((tables, request, patience))
        scales = None
        if spec.int8_cache:
            scales = int8_cache.scales(prompts_LP, request.prompts.lengths_P)
            prompts_LP = int8_cache.rounded(prompts_LP, scales)
        decoder = decoding.TokenDecoder(
            model, embeddings, tables.is_token_V, dtype, _kernel(spec, model), scales
        )
        shape = _shape(spec, model, request)
        pool = Pool(_enqueued(_everywhere(pool.books), request), _on_devices(pool.cache))
        loop = _Loop(spec, shape, decoder, tables, prompts_LP, request.prompt_R)
        start = pool.books
        # The last responses move to fewer slots, where an idle one costs as much as a busy one.
        widths = backends.sizes().slot_counts(shape.slots, spec.sampling)
        for slots, fewer in zip(widths, (*widths[1:], 0), strict=True):
            has_work = functools.partial(loop.has_work, start, patience, fewer)
            pool = jax.lax.while_loop(has_work, functools.partial(loop.round, slots), pool)
        results = (
            pool.books.status_R,
            *_fields(pool.books, tables, spec.sampling),
            pool.books.counts.passes,
        )
    return Pool(_everywhere(pool.books), _on_devices(pool.cache)), _everywhere(results)


def _everywhere(tree: Any) -> Any:
    return jax.tree.map(sharding.constrain, tree)


def _on_devices(cache: decoding.Cache) -> decoding.Cache:
    return jax.tree.map(lambda x: sharding.constrain(x, "whole_rows"), cache)


def _empty_books(count: int, cap: int, shape: PoolShape, shards: int) -> Books:
    zeros_R, zeros_RT = jnp.zeros(count, jnp.int32), jnp.zeros((count, cap), jnp.float32)
    zeros_ZX = jnp.zeros((shards, shape.pages), jnp.int32)
    return Books(
        status_R=zeros_R + EMPTY,
        key_R2=jax.random.key_data(jax.vmap(jax.random.key)(zeros_R)),
        prompt_length_R=zeros_R,
        first_id_R=zeros_R,
        lengths_R=zeros_R,
        ids_RT=zeros_RT.astype(jnp.int32),
        logprobs_RT=zeros_RT,
        entropy_RT=zeros_RT,
        row_ZB=jnp.full((shards, shape.slots), count, jnp.int32),
        owners_Z=Owners(zeros_ZX + shape.slots, zeros_ZX),
        counts=DecodeCounts(*jnp.zeros(3, jnp.int32)),
    )


def _enqueued(books: Books, request: Request) -> Books:
    def key(stream_J: jax.Array) -> jax.Array:
        return jax.random.key_data(
            functools.reduce(jax.random.fold_in, stream_J[1:], jax.random.key(stream_J[0]))
        )

    prompts, prompt_R, is_new_R = request.prompts, request.prompt_R, request.prompt_R >= 0
    length_R = (prompts.lengths_P[prompt_R] - 1).clip(0)
    return books._replace(
        status_R=jnp.where(is_new_R, WAITING, books.status_R),
        key_R2=jnp.where(is_new_R[:, None], jax.vmap(key)(request.stream_RJ), books.key_R2),
        prompt_length_R=jnp.where(is_new_R, length_R, books.prompt_length_R),
        first_id_R=jnp.where(is_new_R, prompts.ids_PS[prompt_R, length_R], books.first_id_R),
        lengths_R=jnp.where(is_new_R, 0, books.lengths_R),
    )


@dataclasses.dataclass(frozen=True)
class _Loop:
    spec: SampleSpec
    shape: PoolShape
    decoder: decoding.TokenDecoder
    tables: TokenTables
    prompts_LP: KVCache
    prompt_R: jax.Array

    def has_work(self, start: Books, patience: jax.Array, more_than: int, pool: Pool) -> jax.Array:
        books = pool.books
        waiting, running = self._is_waiting(books).sum(), (books.status_R == RUNNING).sum()
        has_news = ((books.status_R == FINISHED) & (start.status_R != FINISHED)).any()
        is_early = books.counts.passes - start.counts.passes < patience
        is_patient = is_early | ((patience > 0) & ~has_news)
        return (is_patient | (waiting > 0)) & (waiting + running > more_than)

    def round(self, slots: int, pool: Pool) -> Pool:
        """Runs the model on so many slots of each shard, among which are all the busy ones."""
        books, is_new_ZB = _everywhere(self._scheduled(pool.books))
        shards, count = len(books.row_ZB), len(books.status_R)
        chosen_ZB = jnp.tile(jnp.arange(slots), (shards, 1))
        if slots < self.shape.slots:
            chosen_ZB = jnp.argsort(books.row_ZB == count)[:, :slots]
        row_ZB, is_new_ZB = (
            jnp.take_along_axis(x, chosen_ZB, 1) for x in (books.row_ZB, is_new_ZB)
        )
        table_Z = _everywhere(
            jax.vmap(functools.partial(pages.table, self.shape))(books.owners_Z, chosen_ZB)
        )
        cache = self._with_prompts(pool.cache, row_ZB, is_new_ZB, table_Z.pages_BJ)

        row_B = row_ZB.ravel()
        length_B = books.lengths_R.at[row_B].get(mode="fill", fill_value=0)
        ids_B = jnp.where(length_B > 0, books.ids_RT[row_B, length_B - 1], books.first_id_R[row_B])
        table, fixed, moving = jax.tree.map(
            lambda x: sharding.constrain(x, "rows"),
            (
                jax.tree.map(lambda x_Z: jax.lax.collapse(x_Z, 0, 2), table_Z),
                (books.key_R2[row_B], books.prompt_length_R[row_B]),
                (ids_B, length_B, row_B < count),
            ),
        )
        passes = backends.sizes().passes_a_round
        with jax.named_scope(TOKEN_LOOP):
            (cache, moving), drawn_KB = jax.lax.scan(
                lambda carry, _: self._decode_step(table, fixed[0], fixed[1], carry[0], carry[1]),
                (cache, moving),
                length=passes,
            )
        (_, end_B, is_running_B), drawn_KB = _everywhere((moving, drawn_KB))

        # What a slot draws after its row has stopped, or with none, is out of bounds and dropped.
        position_KB = length_B + jnp.arange(passes)[:, None]
        places = jnp.where(position_KB < end_B, row_B, count), position_KB
        status_R = books.status_R.at[row_B].set(
            jnp.where(is_running_B, RUNNING, FINISHED), mode="drop"
        )
        books = books._replace(
            status_R=status_R,
            lengths_R=books.lengths_R.at[row_B].set(end_B, mode="drop"),
            ids_RT=books.ids_RT.at[places].set(drawn_KB.ids_B, mode="drop"),
            logprobs_RT=books.logprobs_RT.at[places].set(drawn_KB.logprobs_B, mode="drop"),
            entropy_RT=books.entropy_RT.at[places].set(drawn_KB.entropy_B, mode="drop"),
            row_ZB=jnp.where(
                jnp.append(status_R, EMPTY)[books.row_ZB] == RUNNING, books.row_ZB, count
            ),
            counts=books.counts.plus(DecodeCounts(passes, passes * len(row_B))),
        )
        return Pool(_everywhere(books), cache)

    def _is_waiting(self, books: Books) -> jax.Array:
        return (books.status_R == WAITING) & (self.prompt_R >= 0)

    def _scheduled(self, books: Books) -> tuple[Books, jax.Array]:
        """Fills the free slots and finds pages for a round. It also says which slots are new."""
        count, cap = len(books.status_R), self.spec.sampling.max_new_tokens
        (queue_R,) = jnp.nonzero(self._is_waiting(books), size=count, fill_value=count)
        is_new_ZB = books.row_ZB == count
        # The shards take turns. Another begins in each round, since one may have no pages left.
        shift = books.counts.passes // backends.sizes().passes_a_round
        is_new_BZ = jnp.roll(is_new_ZB, shift, 0).T
        turn_ZB = jnp.roll((jnp.cumsum(is_new_BZ) - 1).reshape(is_new_BZ.shape).T, -shift, 0)
        row_ZB = jnp.where(
            is_new_ZB, queue_R.at[turn_ZB].get(mode="fill", fill_value=count), books.row_ZB
        )
        length_ZB = books.lengths_R[row_ZB]
        tokens_ZB = books.prompt_length_R[row_ZB] + jnp.minimum(
            length_ZB + backends.sizes().passes_a_round, cap
        )
        owners_Z, has_room_ZB = jax.vmap(functools.partial(pages.allocate, self.shape))(
            books.owners_Z, is_new_ZB, tokens_ZB * (row_ZB < count), length_ZB
        )
        books = books._replace(
            status_R=books.status_R.at[row_ZB].set(
                jnp.where(has_room_ZB, RUNNING, WAITING), mode="drop"
            ),
            lengths_R=books.lengths_R.at[row_ZB].set(length_ZB * has_room_ZB, mode="drop"),
            row_ZB=jnp.where(has_room_ZB, row_ZB, count),
            owners_Z=owners_Z,
        )
        return books, is_new_ZB & has_room_ZB

    def _with_prompts(
        self, cache: decoding.Cache, row_ZB: jax.Array, is_new_ZB: jax.Array, pages_ZBJ: jax.Array
    ) -> decoding.Cache:
        """Copies the new slots' prompts into their pages, one on each shard at a time."""
        shard_Z, number_ZB = jnp.arange(len(row_ZB)), jnp.cumsum(is_new_ZB, 1) * is_new_ZB

        def insert(number: jax.Array, cache: decoding.Cache) -> decoding.Cache:
            is_next_ZB = number_ZB == number + 1
            slot_Z = is_next_ZB.argmax(1)
            pages_ZJ = jnp.where(
                is_next_ZB.any(1)[:, None], pages_ZBJ[shard_Z, slot_Z], self.shape.pages
            )
            prompt_Z = self.prompt_R[row_ZB[shard_Z, slot_Z]].clip(0)
            return decoding.insert(cache, self.prompts_LP, prompt_Z, pages_ZJ)

        return jax.lax.fori_loop(0, number_ZB.max(), insert, cache)

    def _decode_step(
        self,
        table: Any,
        key_B2: jax.Array,
        prompt_length_B: jax.Array,
        cache: decoding.Cache,
        moving: tuple[jax.Array, ...],
    ) -> tuple[tuple[decoding.Cache, tuple[jax.Array, ...]], sampling.Draw]:
        (ids_B, length_B, is_running_B), settings = moving, self.spec.sampling
        logits_BV, cache = self.decoder.decode(
            cache, table, ids_B, (prompt_length_B + length_B + 1) * is_running_B
        )
        logits_BV, draw = sharding.constrain(logits_BV, "rows", "vocabulary"), self._draw
        if mesh := sharding.current():
            # Each device draws for its own slots, so the attempts of top-p need no exchange.
            own = sharding.partition(mesh, length_B.shape, ("whole_rows",))
            draw = jax.shard_map(
                draw, in_specs=(own, own, own, jax.P()), out_specs=own, check_vma=False
            )  # type: ignore[assignment]
        drawn = draw(key_B2, length_B, logits_BV, self.tables.merged_stops_E)
        ids_B = sharding.constrain(drawn.ids_B, "rows")
        length_B += is_running_B
        stops_B = self.tables.is_stop_V[ids_B] & (not settings.ignore_stop)
        return (
            cache,
            (ids_B, length_B, is_running_B & ~stops_B & (length_B < settings.max_new_tokens)),
        ), drawn

    def _draw(
        self,
        key_B2: jax.Array,
        position_B: jax.Array,
        logits_BV: jax.Array,
        stops_E: jax.Array | None,
    ) -> sampling.Draw:
        settings, temperature = self.spec.sampling, self.spec.logprob_temperature
        drawn = sampling.draw(
            jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(key_B2), position_B),
            logits_BV,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
        )
        if temperature == settings.loss_temperature and stops_E is None:
            return drawn
        return drawn._replace(logprobs_B=_logprobs(logits_BV / temperature, drawn.ids_B, stops_E))


def _logprobs(logits_BV: jax.Array, ids_B: jax.Array, stops_E: jax.Array | None) -> jax.Array:
    """Each of the merged tokens `stops_E` has the probability of them all."""
    model = Distribution.of(logits_BV)
    if stops_E is None:
        return model.at_token(ids_B)
    merged_B = jax.nn.logsumexp(logits_BV[:, stops_E], axis=-1) - model.normaliser_M
    return jnp.where((ids_B[:, None] == stops_E).any(-1), merged_B, model.at_token(ids_B))
