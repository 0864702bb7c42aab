"""The sampler is a pool of slots on the device, each at its own position, fed from a queue."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import decoding, int8_cache
from opd_jax.models.decoder import Decoder, KVCache, Prefix
from opd_jax.ops import backends, sampling
from opd_jax.ops.backends import Backend
from opd_jax.ops.distribution import Distribution
from opd_jax.text.masks import TokenTables
from opd_jax.types import DecodeCounts, Prompts, Rows, Sampled

# Names the loop over tokens, in profiles and in the compiled program.
TOKEN_LOOP = "decode"


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    backend: Backend
    sampling: schema.Sampling
    # At which the log-probabilities are recorded.
    logprob_temperature: float
    int8_cache: bool


class Request(NamedTuple):
    """A token's randomness comes from the stream, its prompt's number, its sample and its position.

    So the number of slots does not change what is sampled.
    """

    prompts: Prompts
    # The seed, and then the numbers that are folded into its key.
    stream_J: jax.Array
    # The last ones may be -1, and get no response.
    numbers_P: jax.Array
    # If given, prompt p is a copy of `prompts[copies_P[p]]`, which is prefilled only once.
    copies_P: jax.Array | None = None


class _Output(NamedTuple):
    ids_RT: jax.Array
    logprobs_RT: jax.Array
    entropy_RT: jax.Array
    lengths_R: jax.Array
    counts: DecodeCounts


class _Pool(NamedTuple):
    cache: Any
    # The row that each slot is writing. A free slot has R, one past the last row.
    row_B: jax.Array
    length_B: jax.Array
    last_ids_B: jax.Array
    next_row: jax.Array
    output: _Output


def slot_count(settings: schema.Sampling, rows: int, row_shards: int) -> int:
    """Returns how many rows decode at once: the same number on every shard."""
    return -(-min(settings.slots or rows, rows) // row_shards) * row_shards


def _in_slots(decode: Callable[[_Pool], _Pool], pool: _Pool, chosen_J: jax.Array) -> _Pool:
    """Runs `decode` on a pool of these slots alone."""

    def split(pool: _Pool) -> tuple[Any, Any]:
        *by_slot, next_row, output = pool
        return by_slot, (next_row, output)

    by_slot, common = split(pool)
    chosen, common = split(decode(_Pool(*jax.tree.map(lambda x: x[chosen_J], by_slot), *common)))
    return _Pool(*jax.tree.map(lambda x, new: x.at[chosen_J].set(new), by_slot, chosen), *common)


def _everywhere(tree: Any) -> Any:
    return jax.tree.map(sharding.constrain, tree)


def _logprobs(logits_BV: jax.Array, ids_B: jax.Array, stops_E: jax.Array | None) -> jax.Array:
    """Each of the merged tokens `stops_E` has the probability of them all."""
    model = Distribution.of(logits_BV)
    if stops_E is None:
        return model.at_token(ids_B)
    merged_B = jax.nn.logsumexp(logits_BV[:, stops_E], axis=-1) - model.normaliser_M
    return jnp.where((ids_B[:, None] == stops_E).any(-1), merged_B, model.at_token(ids_B))


@jax.named_scope("rollout")
def sample(spec: SampleSpec, model: Decoder, tables: TokenTables, request: Request) -> Sampled:
    """Samples a group of responses to each prompt, and returns when all have stopped."""
    dtype, (seed, *path) = spec.backend.dtype, request.stream_J
    key = functools.reduce(jax.random.fold_in, path, jax.random.key(seed))
    prefix = model.prefill(request.prompts, dtype)
    with sharding.for_decoding(spec.sampling.tensor):
        # Whatever passes between the two meshes has to be placed on the other.
        cache_LP = jax.tree.map(
            lambda x: sharding.constrain(x, None, "rows", "heads"), prefix.cache_LP
        )
        prefix = Prefix(cache_LP, *_everywhere(prefix[1:]))
        key, tables, request = _everywhere((key, tables, request))
        scales = None
        if spec.int8_cache:
            scales = int8_cache.scales(cache_LP, request.prompts.lengths_P)
            prefix = prefix._replace(cache_LP=int8_cache.rounded(cache_LP, scales))
        decoder = token_decoder(model, tables.is_token_V, dtype, scales)
        sampled = _decode(spec, decoder, prefix, key, tables, request)
    return _everywhere(sampled)


def token_decoder(
    model: Decoder, is_token_V: jax.Array, dtype: jnp.dtype, scales: KVCache | None = None
) -> decoding.SlotDecoder:
    if not backends.pages_the_cache(dtype):
        return decoding.TokenDecoder(model, is_token_V, dtype, scales)
    from opd_jax.models import paged_decoding  # Pallas takes a second to import.

    return paged_decoding.PagedDecoder(model, is_token_V, dtype, scales)


def _decode(
    spec: SampleSpec,
    decoder: decoding.SlotDecoder,
    prefix: Prefix,
    key: jax.Array,
    tables: TokenTables,
    request: Request,
) -> Sampled:
    settings, temperature = spec.sampling, spec.logprob_temperature
    numbers_P, copies_P = request.numbers_P, request.copies_P
    prompt_count, prompt_cap = len(numbers_P), prefix.cache_LP.keys.shape[3]
    group, cap = settings.group_size, settings.max_new_tokens
    rows, wanted_rows = prompt_count * group, (numbers_P >= 0).sum() * group
    slots = slot_count(settings, rows, sharding.row_shards())
    few = decoder.tail_slots(settings, slots)
    is_stop_V = tables.is_stop_V & (not settings.ignore_stop)

    def prompt_of(row_B: jax.Array) -> jax.Array:
        return jnp.minimum(row_B, rows - 1) // group

    def prefix_of(row_B: jax.Array) -> jax.Array:
        return prompt_of(row_B) if copies_P is None else copies_P[prompt_of(row_B)]

    def token_key(row: jax.Array, position: jax.Array) -> jax.Array:
        prompt_key = jax.random.fold_in(key, numbers_P[prompt_of(row)])
        row_key = jax.random.fold_in(prompt_key, row % group)
        return jax.random.fold_in(row_key, position)

    def refill(pool: _Pool) -> _Pool:
        free_B = _everywhere(pool.row_B == rows)
        row_B = pool.next_row + jnp.cumsum(free_B) - 1
        row_B = jnp.where(row_B < wanted_rows, row_B, rows)
        return pool._replace(
            cache=decoder.insert(pool.cache, prefix, prefix_of(row_B), free_B),
            row_B=jnp.where(free_B, row_B, pool.row_B),
            length_B=jnp.where(free_B, 0, pool.length_B),
            last_ids_B=jnp.where(free_B, prefix.last_ids_P[prefix_of(row_B)], pool.last_ids_B),
            next_row=jnp.minimum(pool.next_row + free_B.sum(), wanted_rows),
        )

    def decode_step(pool: _Pool) -> _Pool:
        positions_B = prefix.lengths_P[prefix_of(pool.row_B)] + pool.length_B
        # A free slot has nothing to attend over.
        positions_B = jnp.where(pool.row_B < rows, positions_B, 0)
        logits_BV, cache = decoder.decode(pool.cache, pool.last_ids_B, positions_B)
        logits_BV = sharding.constrain(logits_BV, "rows", "vocabulary")
        logits_BV = sharding.constrain(logits_BV, "whole_rows")
        drawn = sampling.draw(
            jax.vmap(token_key)(pool.row_B, pool.length_B),
            logits_BV,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
        )
        if temperature != settings.loss_temperature or tables.merged_stops_E is not None:
            logprobs_B = _logprobs(logits_BV / temperature, drawn.ids_B, tables.merged_stops_E)
            drawn = drawn._replace(logprobs_B=logprobs_B)
        # Every device keeps the books of all slots, which then takes no further exchange.
        drawn = _everywhere(drawn)
        # A free slot's row is out of bounds, so what it draws is dropped.
        place, length_B = (pool.row_B, pool.length_B), pool.length_B + 1
        output = _Output(
            pool.output.ids_RT.at[place].set(drawn.ids_B, mode="drop"),
            pool.output.logprobs_RT.at[place].set(drawn.logprobs_B, mode="drop"),
            pool.output.entropy_RT.at[place].set(drawn.entropy_B, mode="drop"),
            pool.output.lengths_R.at[pool.row_B].set(length_B, mode="drop"),
            pool.output.counts.plus(DecodeCounts(passes=1, slot_passes=len(length_B))),
        )
        free_B = (pool.row_B == rows) | is_stop_V[drawn.ids_B] | (length_B == cap)
        row_B, length_B = jnp.where(free_B, rows, pool.row_B), jnp.where(free_B, 0, length_B)
        return _Pool(cache, *_everywhere((row_B, length_B, drawn.ids_B, pool.next_row, output)))

    def has_work(pool: _Pool, for_more_than: int = 0) -> jax.Array:
        return (pool.next_row < wanted_rows) | ((pool.row_B < rows).sum() > for_more_than)

    def decode_in_stages(pool: _Pool, room: int, *later: int) -> _Output:
        """Until a response fills the cache's `room`. Only then does the next stage take memory."""

        def has_room(pool: _Pool) -> jax.Array:
            return (pool.length_B < room).all()

        def decode(pool: _Pool, down_to: int = 0) -> _Pool:
            def needs_no_refill(pool: _Pool) -> jax.Array:
                busy_B, is_waiting = pool.row_B < rows, pool.next_row < wanted_rows
                return jnp.where(is_waiting, busy_B.all(), busy_B.sum() > down_to) & has_room(pool)

            with jax.named_scope(TOKEN_LOOP):
                return jax.lax.while_loop(needs_no_refill, decode_step, pool)

        def go_on(pool: _Pool) -> _Output:
            cache = decoder.grown(pool.cache, later[0] - room)
            return decode_in_stages(pool._replace(cache=cache), *later)

        pool = jax.lax.while_loop(
            lambda pool: has_work(pool, few) & has_room(pool),
            lambda pool: decode(refill(pool), few),
            pool,
        )
        if few:
            # The longest response goes with them, so if it has no room, none moves.
            longest_B = jnp.argsort(jnp.where(pool.row_B < rows, -pool.length_B, 1))
            pool = _in_slots(decode, pool, longest_B[:few])
        if not later:
            return pool.output
        return jax.lax.cond(has_work(pool), go_on, lambda pool: pool.output, pool)

    stages = decoder.stages(prompt_cap, cap)
    zeros_B, zeros_RT = jnp.zeros(slots, jnp.int32), jnp.zeros((rows, cap), jnp.float32)
    pool = _Pool(
        cache=decoder.empty_cache(slots, prompt_cap + stages[0]),
        row_B=zeros_B + rows,
        length_B=zeros_B,
        last_ids_B=zeros_B,
        next_row=jnp.int32(0),
        output=_Output(
            zeros_RT.astype(jnp.int32),
            zeros_RT,
            zeros_RT,
            jnp.zeros(rows, jnp.int32),
            DecodeCounts(*jnp.zeros(3, jnp.int32)),
        ),
    )
    output = decode_in_stages(pool, *stages)

    truncated_R = ~is_stop_V[output.ids_RT[jnp.arange(rows), output.lengths_R - 1]]
    ids_RT, logprobs_RT, entropy_RT, lengths_R, counts = output
    responses = Rows(
        jnp.arange(rows) // group, ids_RT, lengths_R, truncated_R, logprobs_RT, entropy_RT
    )
    return Sampled(responses, counts._replace(kept_tokens=lengths_R.sum()))
