"""The TPU's kernels in the interpreter that models its memory, semaphores and transfers.

It raises on a read out of bounds, and fills with NaN whatever has not been written.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental import pallas
from jax.experimental.pallas import tpu

from opd_jax.ops import attention, splash
from tests.ops import test_attention, test_paged

DETECTING = tpu.InterpretParams(detect_races=True)


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """For each call of a kernel, whether it had one."""
    made, state = [], interpreter.RaceDetectionState
    monkeypatch.setattr(
        interpreter, "RaceDetectionState", lambda **sizes: made.append(state(**sizes)) or made[-1]
    )
    force = functools.partial(tpu.force_tpu_interpret_mode, DETECTING)
    monkeypatch.setattr(tpu, "force_tpu_interpret_mode", lambda _: force())
    with force():
        yield lambda: [each.races_found for each in made]
    tpu.reset_tpu_interpret_mode_state()


def draw(*shapes):
    random = np.random.default_rng(0)
    return [(random.normal(size=shape) / 2).astype(jnp.bfloat16) for shape in shapes]


def assert_close(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), atol=0.06)


@pytest.mark.parametrize("is_packed", [False, True])
def test_splash_forward_and_backward(races, is_packed, monkeypatch):
    """It has one row, because this interpreter cannot run a kernel under `vmap` with more."""
    # The interpreter works through callbacks, which cannot be rematerialised.
    monkeypatch.setattr(jax, "checkpoint", lambda function: function)
    *arrays, upstream = draw((1, 268, 2, 16), (1, 1, 268, 16), (1, 1, 268, 16), (1, 268, 2, 16))
    last = test_attention.two_packs(268)[0][1:] if is_packed else None

    @functools.partial(jax.jit, static_argnums=0)
    def both_ways(attend, *arrays):
        mixed, backward = jax.vjp(lambda *own: attend(*own, last, None), *arrays)
        return mixed, backward(upstream)

    assert_close(both_ways(splash.attend, *arrays), both_ways(attention.plain, *arrays))
    assert races() == [False] * 2


def test_the_paged_kernel_with_idle_slots_and_at_the_end_of_the_cache(races):
    lengths = np.array([0, 1, 256, 0, 0, 257, 512, 0], np.int32)
    arguments = test_paged.filled_pool(lengths, 256, 128, jnp.bfloat16)
    test_paged.assert_writes_one_place_and_reads_its_own("tpu", arguments, atol=0.06)
    assert races() == [False]


def test_it_notices_a_length_past_the_table_of_pages():
    *arguments, lengths = test_paged.filled_pool(np.array([1, 256]), 256, 128, jnp.bfloat16)
    with pytest.raises(Exception, match=r"(?i)out.of.bounds"):
        step = jax.jit(functools.partial(test_paged.write_and_attend, "tpu"))
        jax.block_until_ready(step(*arguments, 3 * lengths))
    # The failed call would otherwise be raised again by whoever next waits for effects.
    jax._src.dispatch.runtime_tokens.clear()


def test_it_notices_a_copy_that_is_read_before_it_is_awaited(races):
    def kernel(source, result, scratch, semaphore):
        copy = tpu.async_copy(source, scratch, semaphore)
        result[...] = scratch[...]
        copy.wait()

    array = jnp.ones((8, 128))
    pallas.pallas_call(
        kernel,
        out_shape=array,
        in_specs=[pallas.BlockSpec(memory_space=pallas.ANY)],
        scratch_shapes=[tpu.VMEM(array.shape, array.dtype), tpu.SemaphoreType.DMA],
    )(array).block_until_ready()
    assert races() == [True]
