"""A step ends when enough responses have finished, and carries the others into the next.

The pool has places for two steps' rows: those that were carried, and then as many new ones. A step
trains on the first half to be ready, so the other half is carried, finished or not. No cache
outlives a step. The new weights read a carried response again, and write on from there.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.decoder import Decoder
from opd_jax.ops.backends import Backend
from opd_jax.packing import Packing
from opd_jax.sampling import loops, sampler
from opd_jax.sampling.books import FINISHED, WAITING, Books, Request, SampleSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Sampled


@dataclasses.dataclass(frozen=True)
class CarrySpec:
    sample: SampleSpec
    packing: Packing
    # So many neighbouring rows are ready only together: a group whose rewards are compared, or 1.
    together: int
    updates: int

    @property
    def backend(self) -> Backend:
        return self.sample.backend


class Carried(NamedTuple):
    """These are the rows that a task has drawn and not yet trained on, the oldest first."""

    # Counted over the whole run. It names a row's prompt and its randomness.
    number_R: jax.Array
    # The steps from each token's to the coming one.
    age_RT: jax.Array
    # Those fields of the `Books` that a row's prompt does not give.
    books: dict[str, jax.Array]


def at_start(sampling: schema.Sampling) -> Carried:
    """Returns the first step's rows, on the host, with nothing written."""
    count, cap = sampling.rows, sampling.max_new_tokens
    books: dict[str, Any] = {
        "status_R": np.full(count, WAITING, np.int32),
        "lengths_R": np.zeros(count, np.int32),
        "ids_RT": np.zeros((count, cap), np.int32),
        "logprobs_RT": np.zeros((count, cap), np.float32),
        "entropy_RT": np.zeros((count, cap), np.float32),
    }
    if sampling.stop_loops:
        books["runs_RJ"] = np.zeros((count, len(loops.periods(cap))), np.int32)
    number_R: Any = np.arange(count, dtype=np.int32)
    return Carried(number_R, books["ids_RT"].copy(), books)


def sample(
    spec: CarrySpec,
    model: Decoder,
    tables: TokenTables,
    request: Request,
    number_R: jax.Array,
    carried: Carried,
) -> tuple[Carried, Sampled]:
    """Returns the rows to carry, and those to train on, with the extra "age".

    The request has the carried rows and the new ones, and begins with the last two steps' prompts.
    """
    settings, count = spec.sample.sampling, len(carried.number_R)
    own = dataclasses.replace(
        spec.sample,
        sampling=dataclasses.replace(settings, slots=min(settings.slots or count, count)),
    )
    pool = sampler.enqueued(sampler.empty_pool(own, model, request), request)
    fields = {
        name: getattr(pool.books, name).at[:count].set(x) for name, x in carried.books.items()
    }
    start, age_RT = pool.books._replace(**fields), jnp.pad(carried.age_RT, [(0, count), (0, 0)])
    is_due_R = age_RT[:, 0] >= settings.max_age

    def is_ready(books: Books) -> jax.Array:
        return (books.status_R == FINISHED).reshape(-1, spec.together).all(1).repeat(spec.together)

    def is_done(books: Books) -> jax.Array:
        is_ready_R = is_ready(books)
        return (is_ready_R.sum() >= count) & (is_ready_R | ~sharding.constrain(is_due_R)).all()

    resuming = sampler.Resuming(2 * settings.prompts, spec.packing)
    books, _ = sampler.decode(
        own, pool._replace(books=start), model, tables, request, is_done, resuming
    )

    is_ready_R = is_ready(books)
    order_R = jnp.argsort(~is_ready_R | (jnp.cumsum(is_ready_R) > count))
    # The oldest rows are the longest, so the updates take turns at them.
    trained, kept = order_R[:count].reshape(-1, spec.updates).T.ravel(), order_R[count:]
    rows = books.rows(request.prompt_R, tables, settings).with_extras(age=age_RT)
    written = (books.lengths_R - start.lengths_R).sum()
    books = books._replace(status_R=jnp.where(books.status_R == FINISHED, FINISHED, WAITING))
    left = Carried(
        number_R, age_RT + rows.is_real_RT, {name: getattr(books, name) for name in fields}
    )
    left = jax.tree.map(lambda x_R: x_R[kept], left)
    rows = jax.tree.map(lambda x_R: x_R[trained], rows)
    return left, Sampled(rows, books.counts._replace(kept_tokens=written))
