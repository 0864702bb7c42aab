"""Which rows and prompts each loop takes together, and how often it traces its body."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.config import schema
from opd_jax.step import microbatches
from opd_jax.types import Batch, PromptPair, Prompts
from tests.step import stepping

# Each prompt's length is its index.
PROMPTS = PromptPair(*[Prompts(np.zeros((6, 8), np.int32), np.arange(6, dtype=np.int32))] * 2)


def traced(loop, function, on_prefill=lambda _: None):
    """Returns a jitted function of rows, which gives `function` prompts and a micro-batch."""

    @contextlib.contextmanager
    def prefilled(prompts):
        on_prefill(prompts.student)
        yield lambda rows: function(prompts.student, rows)

    return jax.jit(lambda rows: loop(prefilled, jax.tree.map(jnp.asarray, Batch(PROMPTS, rows))))


@pytest.mark.parametrize(
    ("cap", "most", "expected"),
    [
        (84, 0, (84,)),
        (1000, 0, (1000, 750, 500, 375, 250, 188, 125)),
        (1000, 4, (1000, 500, 250, 125)),
        (1000, 5, (1000, 750, 500, 250, 125)),
        (16384, 0, (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512, 256, 128, 64)),
        (16384, 2, (16384, 8192)),
    ],
)
def test_buckets_are_the_caps_halves_and_then_lengths_between(cap, most, expected):
    settings = schema.Settings(
        rollout=schema.Sampling(max_new_tokens=cap), train=schema.Train(length_buckets=most)
    )
    assert getattr(stepping.source(settings).spec.microbatched, "lengths", (cap,)) == expected


@pytest.mark.parametrize(
    ("tokens", "least_room", "expected"),
    [(47, 0, {16: 2, 8: 3, 4: 4}), (47, 72, {16: 2, 8: 4, 4: 6}), (4, 72, {16: 1, 8: 1, 4: 1})],
)
def test_a_short_bucket_is_within_the_tokens_and_with_its_prompts_within_the_caps(
    tokens, least_room, expected, monkeypatch
):
    monkeypatch.setattr(microbatches, "LEAST_ROOM", least_room)
    sizes = {}

    def note(_, rows):
        sizes[rows.ids_RT.shape[1]] = len(rows.ids_RT)
        return rows.lengths_R.sum()

    rows = stepping.rows(np.ones((24, 16), int), np.ones(24, int))
    traced(microbatches.Bucketed(tokens, (16, 8, 4)), note).trace(rows)
    assert sizes == expected


@pytest.mark.parametrize(
    ("lengths", "calls"),
    [
        # The second micro-batch has room for a row that is shorter than it needs to be.
        ([3, 16, 1, 7, 4, 2, 0], [(1, 16), (2, 8), (4, 4)]),
        ([2, 3, 1, 4, 4, 2, 1], [(4, 4), (4, 4)]),
        ([9] * 7, [(1, 16)] * 7),
        ([0] * 7, []),
    ],
)
def test_each_row_runs_once_in_the_shortest_bucket_that_is_left(lengths, calls):
    lengths, seen = np.array(lengths), []
    values = np.arange(1, 7 * 16 + 1).reshape(7, 16) * (np.arange(16) < lengths[:, None])

    def doubled(_, rows):
        shape = rows.ids_RT.shape
        jax.debug.callback(lambda: seen.append(shape), ordered=True)
        return rows.ids_RT.sum(), 2 * rows.ids_RT

    loop = microbatches.Bucketed(16, (16, 8, 4))
    total, by_row = traced(loop, doubled)(stepping.rows(values, lengths))
    jax.effects_barrier()
    assert total == values.sum()
    np.testing.assert_array_equal(by_row, 2 * values)
    assert seen == calls


@pytest.mark.parametrize(
    ("prompts", "prefilled"),
    [
        ([1, 2, 3, 4, 5], [[1, 2], [3, 4], [5, 0]]),
        ([1, 2, 2, 3, 3, 3, 3], [[1, 2], [3, 0]]),
        ([1] * 7, [[1, 0]]),
        ([], []),
    ],
)
def test_each_prompt_is_prefilled_once_and_each_row_meets_its_own(prompts, prefilled):
    prompt_R, seen = np.pad(np.array(prompts, np.int32), (0, 7 - len(prompts))), []
    values = np.arange(1, 15).reshape(7, 2) * (prompt_R > 0)[:, None]

    def note(prompts):
        jax.debug.callback(lambda x: seen.append(x.tolist()), prompts.lengths_P, ordered=True)

    def scaled(prompts, rows):
        return rows.ids_RT.sum(), rows.ids_RT * prompts.lengths_P[rows.prompt_R, None]

    two_rows = microbatches.ByDistinctPrompts(2 * (8 + 2))
    rows = stepping.rows(values, np.sign(prompt_R))._replace(prompt_R=prompt_R)
    total, by_row = traced(two_rows, scaled, note)(rows)
    jax.effects_barrier()
    assert seen == prefilled and total == values.sum()
    np.testing.assert_array_equal(by_row, values * prompt_R[:, None])


@pytest.mark.parametrize("has_mesh", [False, True])
@pytest.mark.parametrize(
    ("loop", "lengths"),
    [
        (microbatches.Even(48), [16]),
        (microbatches.Bucketed(48, (16, 8, 4)), [16, 8, 4]),
        (microbatches.WithPrompts(48), [16]),
        (microbatches.ByDistinctPrompts(48), [16]),
    ],
    ids=str,
)
def test_a_body_is_traced_once_for_each_shape(loop, lengths, has_mesh):
    bodies, prefills = [], []

    def note(_, rows):
        bodies.append(rows.ids_RT.shape[1])
        return rows.ids_RT.sum(), rows.ids_RT

    with jax.set_mesh(stepping.mesh()) if has_mesh else contextlib.nullcontext():
        rows = stepping.rows(np.ones((7, 16), np.int32), np.full(7, 9))
        traced(loop, note, prefills.append).trace(rows)
    assert (bodies, len(prefills)) == (lengths, 1)
