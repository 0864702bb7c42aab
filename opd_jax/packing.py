"""A batch goes through a model in packs: sequences of one length, which rows fill end to end.

A pack holds each of its prompts once, followed by the responses that continue it:

    | prompt A | response | response | prompt B | response | padding |

A micro-batch is one pack on each shard of rows. `packed` calls a function on each of them:

    def hidden_states(packs):
        return packs.student.responses(model(packs.student, dtype))

    hidden_RTD = packed(hidden_states, batch, packing)

The function sees the response positions alone, moved to the front, as [B, C, ...]. Such arrays
come back as [R, T, ...], with zeros in the padding, and scalars and vectors are summed.

Shapes are fixed when a program is compiled, so packs come in up to four sizes, and the rows'
lengths decide how many there are of each. As a rule there is one size, or two.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.ops import backends, chunks
from opd_jax.types import Batch, Packed, Prompts, Rows

# Stands for a `train.microbatch_tokens` of 0 where nothing has chosen another. It suits a CPU.
DEFAULT_TOKENS = 512
# A response so many times as long as its prompt goes wherever it fits best, away from its group.
_FREE_OF_GROUP = 8
# A prompt that is over this share of the smallest pack takes a pack that holds its whole group.
_COSTLY_PROMPT = 1 / 4
# A smaller pack is not worth compiling: its time goes on gathering the weights.
_LEAST_FOR_THE_REST = 1024


class Size(NamedTuple):
    """A pack has room for so many of the longest prompts and so many response positions.

    Any prompt or response may use any of that room.
    """

    prompts: int
    tokens: int
    # It is taken only if all the rows that are left fit into one micro-batch of it.
    is_for_the_rest: bool = False

    def length(self, prompt_width: int, stretch: float = 1) -> int:
        """`stretch` is how many positions a model needs for each of the student's."""
        length = self.prompts * prompt_width + math.ceil(stretch * self.tokens)
        return length + -length % 8


@dataclasses.dataclass(frozen=True)
class Packing:
    # As in `train.microbatch_tokens`.
    tokens: int
    # At most so many rows share a prompt, where the batch's shapes do not say so.
    group_size: int = 1
    # So many do as a rule, where the batch has room for more prompts than it uses.
    usual_group: int = 1
    # In one pack, or 0 for no limit.
    most_rows: int = 0

    def sizes(self, rows: int, group: int, width: int, cap: int, shards: int) -> list[Size]:
        """Returns the sizes from the largest down. Any row fits into the first.

        `group` is the batch's rows for each of its prompts, and `width` the longest prompt.
        """
        tokens = self.tokens or DEFAULT_TOKENS
        count = chunks.even_size(-(-rows // shards), tokens // (cap + width * (group == 1)))
        usual = Size(-(-count // group), count * cap)
        sizes = {
            usual,
            usual._replace(tokens=max(usual.tokens, min(self.group_size * cap, tokens))),
        }
        if cap >= 2 * tokens:
            sizes.add(Size(1, tokens))
        elif shards > 1:
            # Many shards seldom have enough tokens to fill a micro-batch.
            parts = (Size(-(-usual.prompts // n), usual.tokens // n, True) for n in (2, 4))
            sizes |= {size for size in parts if size.tokens >= _LEAST_FOR_THE_REST}
        if cap >= 16 * tokens:
            sizes.add(Size(1, math.isqrt(cap * tokens)))
        return sorted(sizes, reverse=True)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["student", "teacher"], meta_fields=["size"]
)
@dataclasses.dataclass(frozen=True)
class Packs:
    """One micro-batch holds the same rows for both models, each in its own prompts and tokens."""

    student: Packed
    teacher: Packed
    size: Size

    def map_positions(
        self,
        function: Callable[[Any], Any],
        tree_BC: Any,
        limit: int = 0,
        count: jax.Array | None = None,
    ) -> Any:
        """Applies a function of positions, [M, ...], to at most `limit` of each pack's at a time.

        It stops after the last response, or after `count` positions, and leaves zeros.
        """
        size = chunks.even_size(self.size.tokens, limit or backends.sizes().head_chunk)
        rows, length = jax.tree.leaves(tree_BC)[0].shape[:2]
        parts = jax.tree.map(lambda x: jax.lax.collapse(chunks.split_time(x, size), 1, 3), tree_BC)
        body = _traced_once(function)

        def fill(index: jax.Array, stack: Any) -> Any:
            results = body(jax.tree.map(lambda x: x[index], parts))
            return jax.tree.map(lambda all_, x: all_.at[index].set(x), stack, results)

        shapes = body.eval_shape(jax.tree.map(lambda x: x[0], parts))
        stack = jax.tree.map(
            lambda x: sharding.constrain(
                jnp.zeros((-(-length // size), *x.shape), x.dtype), None, "rows"
            ),
            shapes,
        )
        stack = jax.lax.fori_loop(
            0, -(-(self.student.used if count is None else count) // size), fill, stack
        )
        return jax.tree.map(
            lambda x: chunks.join_time(x.reshape(len(x), rows, size, *x.shape[2:]), length), stack
        )


# A loop needs the shapes of its body's results beforehand. This way, asking traces it only once.
_traced_once = functools.partial(jax.jit, inline=True)


class MicroBatches(NamedTuple):
    """These are all of one size. `make` returns each one's packs, from `start` up to `end`."""

    make: Callable[[jax.Array], Packs]
    start: jax.Array
    end: jax.Array


def packed(function: Callable[[Packs], Any], batch: Batch, packing: Packing, parts: int = 1) -> Any:
    """Calls `function` on every micro-batch of the rows that are not empty.

    The rows may be one of several equal `parts` of those that the prompts have.
    """
    body, results = _traced_once(function), None
    for make, start, end in micro_batches(batch, packing, parts):
        shapes = body.eval_shape(make(start))
        if results is None:
            results = jax.tree.map(
                lambda x: jnp.zeros(
                    (*batch.rows.ids_RT.shape, *x.shape[2:]) if x.ndim > 1 else x.shape, x.dtype
                ),
                shapes,
            )

        def add(index: jax.Array, results: Any, make: Any = make) -> Any:
            packs = make(index)
            return jax.tree.map(functools.partial(_put, packs.student), results, body(packs))

        results = jax.lax.fori_loop(start, end, add, results)
    return results


def micro_batches(batch: Batch, packing: Packing, parts: int = 1) -> list[MicroBatches]:
    rows, shards = batch.rows, sharding.row_shards()
    (count, cap), (prompts, width) = rows.ids_RT.shape, batch.prompts.student.ids_PS.shape
    group = max(count * parts // prompts, packing.usual_group)
    texts = _texts(batch)
    sizes = packing.sizes(count, group, width, cap, shards)
    lengths = [
        [size.length(t.prompts.ids_PS.shape[1], t.ids_RT.shape[1] / cap) for t in texts]
        for size in sizes
    ]
    usual = sum(not size.is_for_the_rest for size in sizes) - 1
    plan = _plan(
        texts, rows.prompt_R, rows.lengths_R > 0, np.array(lengths), usual, packing.most_rows
    )
    layouts = [_Layout.of(text, rows.prompt_R, plan) for text in texts]

    found, end = [], jnp.int32(0)
    for kind, size in enumerate(sizes):
        start, end = end, end + (plan.kind_N[::shards] == kind).sum()
        found.append(
            MicroBatches(functools.partial(_packs, layouts, lengths[kind], size), start, end)
        )
    return found


def _put(packs: Packed, results_RT: jax.Array, new_BC: jax.Array) -> jax.Array:
    if new_BC.ndim < 2:
        return results_RT + new_BC
    row_BC, position_BC, new_BC = map(sharding.constrain, (packs.row_BC, packs.position_BC, new_BC))
    return sharding.constrain(results_RT.at[row_BC, position_BC].set(new_BC, mode="drop"))


class _Text(NamedTuple):
    """These are the rows as one model reads them."""

    prompts: Prompts
    ids_RT: jax.Array
    lengths_R: jax.Array

    def prompt_lengths(self, prompt_R: jax.Array) -> jax.Array:
        """A prompt's last token is left out, since it opens each of its responses."""
        return (self.prompts.lengths_P[prompt_R] - 1).clip(0)


def _texts(batch: Batch) -> tuple[_Text, _Text]:
    # Every device keeps all the ids, and lays out its own packs with no exchange.
    prompts, rows = sharding.everywhere(Batch(batch.prompts, batch.rows._replace(extras={})))
    student = _Text(prompts.student, rows.ids_RT, rows.lengths_R)
    return student, _Text(prompts.teacher, *_for_teacher(rows))


def _for_teacher(rows: Rows) -> tuple[jax.Array, jax.Array]:
    if (alignment := rows.alignment) is None:
        return rows.ids_RT, rows.lengths_R
    return alignment.teacher_ids_RU, (alignment.span_RU < rows.ids_RT.shape[1]).sum(1)


class _Plan(NamedTuple):
    # The pack of each row, and N for an empty one. Micro-batch m has the m-th run of packs.
    pack_R: jax.Array
    # The index of each pack's size, or -1 if it is not used.
    kind_N: jax.Array


def _plan(
    texts: tuple[_Text, _Text],
    prompt_R: jax.Array,
    is_real_R: jax.Array,
    lengths_K2: np.ndarray,
    usual: int,
    most_rows: int,
) -> _Plan:
    """Puts each row into the first pack that has its prompt and room, or else the first with room.

    The last axis, of 2, is the two models. If no pack has room, a new micro-batch begins, of the
    smallest size that suits the row. The sizes after the `usual` one are for the rest. Long rows
    come first, and short ones fill the gaps.
    """
    count, shards = len(prompt_R), sharding.row_shards()
    packs = count + -count % shards
    prompt_R2 = jnp.stack([text.prompt_lengths(prompt_R) for text in texts], 1)
    own_R2 = jnp.stack([text.lengths_R for text in texts], 1)
    is_free_R = own_R2[:, 0] > _FREE_OF_GROUP * prompt_R2[:, 0]
    group_R2 = jax.ops.segment_sum(own_R2, prompt_R, len(texts[0].prompts.lengths_P))[prompt_R]
    is_costly_R1 = prompt_R2[:, :1] > _COSTLY_PROMPT * lengths_K2[usual, 0]
    need_R2 = prompt_R2 + jnp.where(is_costly_R1 & ~is_free_R[:, None], group_R2, own_R2)

    def smallest(need_R2: jax.Array) -> jax.Array:
        return (need_R2[:, None] <= lengths_K2[1:]).all(-1).sum(-1)

    kind_R = smallest(need_R2).clip(max=usual)
    order_R = jnp.lexsort((-own_R2[:, 0], jnp.where(is_free_R, -1, prompt_R), kind_R, ~is_real_R))
    if usual + 1 < len(lengths_K2):
        # What each row and those after it need of a pack. A group is taken to pay one prompt.
        share_R2 = own_R2 + prompt_R2 * (own_R2 / group_R2.clip(1))
        rest_R2 = jnp.maximum(
            jax.lax.cumsum(share_R2[order_R], reverse=True) / shards,
            jax.lax.cummax((need_R2 * is_real_R[:, None])[order_R], reverse=True),
        )
        kind_R = kind_R.at[order_R].max(smallest(rest_R2))

    def place(index: jax.Array, carry: tuple[_Plan, jax.Array]) -> tuple[_Plan, jax.Array]:
        (pack_R, kind_N), room_N2 = carry
        row, pack_N = order_R[index], jnp.arange(packs)
        has_prompt_N = (
            jnp.zeros(packs, bool)
            .at[jnp.where(prompt_R == prompt_R[row], pack_R, packs)]
            .set(True, mode="drop")
        )
        cost_N2 = own_R2[row] + jnp.where(has_prompt_N[:, None], 0, prompt_R2[row])
        fits_N = (cost_N2 <= room_N2).all(1)
        if most_rows:
            fits_N &= (pack_R == pack_N[:, None]).sum(1) < most_rows
        is_new_N = ~fits_N.any() & (pack_N // shards == (kind_N >= 0).sum() // shards)
        room_N2 = jnp.where(is_new_N[:, None], jnp.asarray(lengths_K2)[kind_R[row]], room_N2)
        pack = jnp.argmax((fits_N | is_new_N) * (1 + has_prompt_N))
        plan = _Plan(pack_R.at[row].set(pack), jnp.where(is_new_N, kind_R[row], kind_N))
        return plan, room_N2.at[pack].subtract(cost_N2[pack])

    empty = _Plan(jnp.full(count, packs), jnp.full(packs, -1)), jnp.zeros((packs, 2), jnp.int32)
    return sharding.everywhere(jax.lax.fori_loop(0, is_real_R.sum(), place, empty)[0])


class _Layout(NamedTuple):
    """One model's packs lie end to end without their padding. The arrays follow the rows there."""

    text: _Text
    row_R: jax.Array
    pack_R: jax.Array
    prompt_R: jax.Array
    # Where a row's response ends, and the last response that follows the same copy of its prompt.
    end_R: jax.Array
    group_end_R: jax.Array
    # Where it ends among the responses alone.
    response_end_R: jax.Array

    @classmethod
    def of(cls, text: _Text, prompt_R: jax.Array, plan: _Plan) -> "_Layout":
        row_R = jnp.lexsort((prompt_R, plan.pack_R))
        pack_R, prompt_R, lengths_R = plan.pack_R[row_R], prompt_R[row_R], text.lengths_R[row_R]
        differs = (jnp.diff(pack_R) != 0) | (jnp.diff(prompt_R) != 0)
        end_R = jnp.cumsum(jnp.append(True, differs) * text.prompt_lengths(prompt_R) + lengths_R)
        group_end_R = jax.lax.cummin(
            jnp.where(jnp.append(differs, True), end_R, end_R[-1]), reverse=True
        )
        return cls(text, row_R, pack_R, prompt_R, end_R, group_end_R, jnp.cumsum(lengths_R))

    def packs(self, pack_B: jax.Array, length: int) -> Packed:
        text, count, index_C = self.text, len(self.row_R), jnp.arange(length)
        lengths_R = text.lengths_R[self.row_R]

        def find(end_R: jax.Array) -> tuple[jax.Array, ...]:
            """Returns each position's row and place in its response, and where each pack begins."""
            start_B1, stop_B1 = (
                jnp.where(self.pack_R < bound_B[:, None], end_R, 0).max(1, keepdims=True)
                for bound_B in (pack_B, pack_B + 1)
            )
            at_BC = sharding.constrain(start_B1 + index_C, "rows")
            row_BC = (end_R[:-1] <= at_BC[..., None]).sum(-1)
            return row_BC, at_BC - (end_R - lengths_R)[row_BC], at_BC < stop_B1, start_B1

        # A prompt's tokens have negative places.
        row_BS, place_BS, is_real_BS, start_B1 = find(self.end_R)
        position_BS = jnp.where(
            is_real_BS, text.prompt_lengths(self.prompt_R)[row_BS] + place_BS, 0
        )
        of_prompt_BS = text.prompts.ids_PS.at[self.prompt_R[row_BS], position_BS].get(mode="clip")
        of_response_BS = text.ids_RT.at[self.row_R[row_BS], (place_BS - 1).clip(0)].get(mode="clip")
        end_BS = jnp.where(place_BS < 0, self.group_end_R[row_BS], self.end_R[row_BS]) - start_B1
        row_BC, position_BC, is_real_BC, _ = find(self.response_end_R)
        # By row, wherever it is. A row's own pack reads it.
        in_order = jnp.zeros(count, jnp.int32).at[self.row_R].set
        first_R, first_response_R = (
            in_order(
                end_R
                - lengths_R
                - jnp.append(0, end_R)[
                    jnp.searchsorted(self.pack_R, self.pack_R, method="compare_all")
                ]
            )
            for end_R in (self.end_R, self.response_end_R)
        )
        return Packed(
            ids_BS=jnp.where(place_BS > 0, of_response_BS, of_prompt_BS) * is_real_BS,
            positions_BS=position_BS,
            last_BS=jnp.where(is_real_BS, end_BS - 1, index_C),
            is_real_BS=is_real_BS,
            is_response_BS=is_real_BS & (place_BS >= 0),
            row_BC=jnp.where(is_real_BC, self.row_R[row_BC], count),
            position_BC=position_BC * is_real_BC,
            first_R=first_R,
            first_response_R=first_response_R,
        )


def _packs(layouts: list[_Layout], lengths: list[int], size: Size, index: jax.Array) -> Packs:
    pack_B = index * sharding.row_shards() + jnp.arange(sharding.row_shards())
    student, teacher = (own.packs(pack_B, n) for own, n in zip(layouts, lengths, strict=True))
    return Packs(student, teacher, size)
