"""The compiled token loop writes into its cache, and never copies it. This reads the CPU's."""

import itertools

import jax
import pytest

from opd_jax.config import validation
from opd_jax.models import decoding
from opd_jax.planning import compiled_text
from opd_jax.training.preparation import set_up
from opd_jax.training.trainer import Trainer

# No other array has an axis longer than this and shorter than twice it.
CAP = 701
# The last responses move to one.
SLOTS = 5, 1


def operations_that_give_a_cache(pair):
    settings = {"rollout.max_new_tokens": CAP, "rollout.slots": SLOTS[0]}
    settings |= {"train.length_buckets": 1}
    setup = set_up(validation.resolve(pair.config(settings)))
    trainer = Trainer(setup)
    program = compiled_text.Program(trainer.compiled.as_text())
    trainer.close()
    student = setup.pair.student.architecture
    found, width = {slots: set() for slots in SLOTS}, student.kv_heads * student.head_width
    for loop in range(len(SLOTS)):
        for instruction, _ in program.decoding_step(student.layers, loop):
            for array, slots in itertools.product(instruction.results, SLOTS):
                if any(CAP < n < 2 * CAP and array.size == n * slots * width for n in array.shape):
                    found[slots].add(instruction.operation)
    return found.values()


@pytest.mark.parametrize("reads_the_old_cache", [False, True])
def test_only_a_planted_fault_copies_the_cache(pair, monkeypatch, reads_the_old_cache):
    step = decoding.TokenDecoder.__call__

    def keeping_the_old(decoder, cache, *arguments):
        logits, new = step(decoder, cache, *arguments)
        old, new = jax.lax.optimization_barrier((cache, new))
        return logits + (old[0].keys * new[0].keys).sum(), new

    monkeypatch.setattr(decoding, "cache_stages", lambda prompt, cap, _: (cap,))
    if reads_the_old_cache:
        monkeypatch.setattr(decoding.TokenDecoder, "__call__", keeping_the_old)
    for operations in operations_that_give_a_cache(pair):
        assert operations & {"scatter", "dynamic-update-slice"}
        assert bool(operations & {"copy", "transpose"}) == reads_the_old_cache, operations
