"""The compiled token loop writes into its cache, and never copies it. This reads the CPU's."""

import jax
import pytest

from opd_jax.models import decoding
from opd_jax.planning import compiled_text
from tests.step import stepping

CAP = 701
# The last responses move to one.
SLOTS = 5, 1


def loops_of(pair):
    settings = {"rollout.max_new_tokens": CAP, "rollout.slots": SLOTS[0]}
    settings |= {"train.length_buckets": 1}
    with stepping.running(pair.config(settings)) as run:
        program = compiled_text.CompiledText(run.compiled().as_text())
    return compiled_text.token_loops(program, run.task.pair.student.architecture.layers)


@pytest.mark.parametrize("reads_the_old_cache", [False, True])
def test_only_a_planted_fault_copies_the_cache(pair, monkeypatch, reads_the_old_cache):
    step = decoding.TokenDecoder.decode

    def keeping_the_old(decoder, cache, *arguments):
        logits, new = step(decoder, cache, *arguments)
        old, new = jax.lax.optimization_barrier((cache, new))
        return logits + (old[0].keys * new[0].keys).sum(), new

    monkeypatch.setattr(decoding, "cache_stages", lambda prompt, cap, _: (cap,))
    if reads_the_old_cache:
        monkeypatch.setattr(decoding.TokenDecoder, "decode", keeping_the_old)
    loops = loops_of(pair)
    assert [loop.cache.shape[0] for loop in loops] == sorted(SLOTS)
    for loop in loops:
        assert bool(loop.cache_copies) == reads_the_old_cache, loop
