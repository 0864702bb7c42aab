"""The compiled token loop writes into its cache, and never copies it. This reads the CPU's."""

import jax
import pytest

from opd_jax.config import schema
from opd_jax.models import decoding
from opd_jax.planning import compiled_text
from tests import tiny
from tests.step import stepping

CAP = 701
# The last responses move to two.
SLOTS = 8


def loops_of(pair):
    settings = schema.Sampling(group_size=SLOTS, max_new_tokens=CAP)
    model = tiny.load_decoder(pair.student)
    program = stepping.sampling_program(model, [[3, 1, 4]], settings, stepping.tables())
    return compiled_text.token_loops(compiled_text.CompiledText(program.compile().as_text()))


@pytest.mark.parametrize("reads_the_old_cache", [False, True])
def test_only_a_planted_fault_copies_the_cache(pair, monkeypatch, reads_the_old_cache):
    step = decoding.TokenDecoder.decode

    def keeping_the_old(decoder, cache, *arguments):
        logits, new = step(decoder, cache, *arguments)
        old, new = jax.lax.optimization_barrier((cache, new))
        return logits + (old[0][0].keys * new[0][0].keys).sum(), new

    # The compiler would dissolve a loop of one pass.
    stepping.resize(monkeypatch, passes_a_round=16)
    if reads_the_old_cache:
        monkeypatch.setattr(decoding.TokenDecoder, "decode", keeping_the_old)
    loops = loops_of(pair)
    assert [loop.cache.shape for loop in loops] == [(SLOTS * 12, 2, 64, 8)] * 2
    for loop in loops:
        assert bool(loop.cache_copies) == reads_the_old_cache, loop
