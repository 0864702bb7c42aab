"""Packs hold each token once, where a plain layout in Python has it. No model takes part."""

import contextlib
import functools
import itertools

import jax
import numpy as np
import pytest

from opd_jax import packing, sharding
from opd_jax.planning import lengths
from opd_jax.types import Alignment, Batch, PromptPair, Prompts, Rows
from tests.step import stepping

PROMPTS, GROUP, CAP, THEIR_CAP = 5, 3, 32, 48


def random_batch(seed, share_empty):
    """Every token has an id of its own. The teacher has other prompts and other lengths."""
    random, ids = np.random.default_rng(seed), itertools.count(1)

    def texts(sizes):
        return [[next(ids) for _ in range(size)] for size in sizes]

    def sizes(cap):
        drawn = random.geometric(4 / cap, PROMPTS * GROUP).clip(max=cap)
        return np.where(random.random(len(drawn)) < 0.15, cap, drawn) * is_real

    is_real = random.random(PROMPTS * GROUP) >= share_empty
    prompts = [Prompts.of(texts([1, *random.integers(1, n + 1, 3), n]), n) for n in (8, 16)]
    ours, theirs = (Rows.of(texts(sizes(cap)), GROUP, cap, ()) for cap in (CAP, THEIR_CAP))
    alignment = Alignment(
        theirs.ids_RT, CAP * ~theirs.is_real_RT, None, ours.ids_RT, ours.is_real_RT
    )
    rows = ours._replace(prompt_R=random.permutation(ours.prompt_R), alignment=alignment)
    return Batch(PromptPair(*prompts), rows), (ours, theirs)


def assert_laid_out(pack, prompts, prompt_R, rows):
    """Returns the rows of one shard's pack, in their order."""
    order = [row for row in dict.fromkeys(pack.row_BC.tolist()) if row < len(prompt_R)]
    tokens, predicted = [], []  # A token is its id, its position and the last place that sees it.
    groups = [(p, list(own)) for p, own in itertools.groupby(order, prompt_R.__getitem__)]
    assert len(groups) == len({prompt for prompt, _ in groups})
    for prompt, own in groups:
        *start, opening = prompts.ids_PS[prompt, : prompts.lengths_P[prompt]]
        end = len(tokens) + len(start) + rows.lengths_R[own].sum()
        tokens += [(token, n, end - 1) for n, token in enumerate(start)]
        for row in own:
            assert (pack.first_R[row], pack.first_response_R[row]) == (len(tokens), len(predicted))
            read = [opening, *rows.ids_RT[row, : rows.lengths_R[row] - 1]]
            end = len(tokens) + len(read)
            tokens += [(token, len(start) + n, end - 1) for n, token in enumerate(read)]
            predicted += [(row, n) for n in range(len(read))]
    tokens += [(0, 0, n) for n in range(len(tokens), len(pack.ids_BS))]
    predicted += [(len(prompt_R), 0)] * (len(pack.row_BC) - len(predicted))
    assert [*zip(pack.ids_BS, pack.positions_BS, pack.last_BS, strict=True)] == tokens
    assert [*zip(pack.row_BC, pack.position_BC, strict=True)] == predicted
    return order


@pytest.mark.parametrize(("shards", "tokens", "kinds"), [(1, 12, 2), (4, 80, 3)])
def test_each_token_is_in_one_pack_and_results_return_to_their_rows(
    shards, tokens, kinds, monkeypatch
):
    monkeypatch.setattr(sharding, "row_shards", lambda: shards)
    monkeypatch.setattr(packing, "_LEAST_FOR_THE_REST", 16)
    seen, shapes = [], set()

    @jax.jit
    def run(batch):
        def doubled(packs):
            jax.debug.callback(lambda *both: seen.append(both), packs.student, packs.teacher)
            own = packs.student.take(batch.rows.ids_RT)
            read = packs.student.responses(packs.student.positions_BS + 1)
            return own.sum(), packs.map_positions(lambda x: 2 * x, own, limit=5), read

        return packing.packed(doubled, batch, packing.Packing(tokens))

    for seed, share_empty in enumerate([0, 0, 0.2, 0.2, 0.5, 0.8, 1]):
        seen.clear()
        batch, by_model = random_batch(seed, share_empty)
        rows, (total, twice, positions), placed = batch.rows, run(batch), []
        jax.effects_barrier()
        for both, shard in itertools.product(jax.tree.map(np.asarray, seen), range(shards)):
            shapes.add(both[0].ids_BS.shape)
            ours, theirs = (
                assert_laid_out(
                    packs._make(x[shard] if x.ndim > 1 else x for x in packs), p, rows.prompt_R, own
                )
                for packs, p, own in zip(both, batch.prompts, by_model, strict=True)
            )
            assert ours == theirs and (ours or shard)
            placed += ours
        assert sorted(placed) == np.flatnonzero(rows.lengths_R).tolist()
        assert total == rows.ids_RT.sum()
        np.testing.assert_array_equal(twice, 2 * rows.ids_RT)
        expected = batch.prompts.student.lengths_P[rows.prompt_R, None] + np.arange(CAP)
        np.testing.assert_array_equal(positions, expected * rows.is_real_RT)
    assert len(shapes) == kinds


def batch_of(lengths_R, group, cap, prompt):
    prompts = Prompts.of([[1] * prompt] * (len(lengths_R) // group), prompt)
    return Batch(
        PromptPair(prompts, prompts), Rows.of([[2] * n for n in lengths_R], group, cap, ())
    )


@functools.partial(jax.jit, static_argnums=0)
def counts(settings, batch):
    """Counts all positions, and those that hold a token of a prompt."""

    def count(packs):
        return jax.numpy.int32(packs.student.ids_BS.size), (packs.student.ids_BS == 1).sum()

    return packing.packed(count, batch, settings)


def test_a_long_prompt_is_laid_out_once_for_its_group():
    lengths_R = np.random.default_rng(0).integers(1, 17, 24)
    _, of_prompts = counts(packing.Packing(8 * 16), batch_of(lengths_R, 8, 16, prompt=200))
    # A prompt's last token opens each of its responses.
    assert of_prompts == 3 * 199 + 24


@pytest.mark.parametrize("workload", lengths.WORKLOADS)
def test_the_recipes_lengths_leave_little_padding(workload):
    cap, prompt, computed, real = lengths.CAP // 16, 8, 0, 0
    for lengths_R in lengths.draw(workload, cap, (8, 64)):
        computed += counts(packing.Packing(8192 // 16), batch_of(lengths_R, 8, cap, prompt))[0]
        real += lengths_R.sum() + 8 * prompt
    assert 1 <= computed / real <= 1.3


def test_many_shards_take_a_small_pack_for_few_tokens(monkeypatch):
    monkeypatch.setattr(sharding, "row_shards", lambda: 16)
    cap, prompt, computed, least = 2048, 200, 0, 0
    for lengths_R in lengths.draw("early", cap, (8, 64)):
        computed += counts(packing.Packing(8192), batch_of(lengths_R, 8, cap, prompt))[0]
        least += 16 * (cap + prompt)
    assert 1 <= computed / least <= 1.3


@pytest.mark.parametrize(("has_mesh", "tokens", "sizes"), [(False, 48, [48]), (True, 8, [16, 8])])
def test_a_body_is_traced_once_for_each_size(has_mesh, tokens, sizes):
    traced = []

    def note(packs):
        traced.append(packs.size.tokens)
        return packs.student.ids_BS.sum(), packs.student.position_BC

    with jax.set_mesh(stepping.mesh()) if has_mesh else contextlib.nullcontext():
        loop = jax.jit(lambda batch: packing.packed(note, batch, packing.Packing(tokens)))
        loop.trace(batch_of([9] * 6, 3, 16, prompt=8))
    assert traced == sizes
