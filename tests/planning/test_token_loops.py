"""A small program, written out, of which each figure can be counted by eye."""

from types import SimpleNamespace

import pytest

from opd_jax.planning import compiled_text, lowering, plan, slices

PROGRAM = """
%one_layer (stack: bf16[3,2,8], index: s32[]) -> bf16[2,8] {
  %stack = bf16[3,2,8]{2,1,0} parameter(0)
  %index = s32[] parameter(1)
  %part = bf16[1,2,8]{2,1,0} dynamic-slice(%stack, %index)
  ROOT %flat = bf16[2,8]{1,0} bitcast(%part)
}
%layer (p: f32[]) -> f32[] {
  %weights = bf16[3,2,8]{2,1,0} get-tuple-element(%p), index=0
  %i = s32[] get-tuple-element(%p), index=1
  %own = bf16[2,8]{1,0} fusion(%weights, %i), kind=kLoop, calls=%one_layer
  %s = (bf16[2,8]{1,0}, bf16[8,8]{1,0}) all-gather-start(%own)
  ROOT %d = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather-done(%s)
}
%token (p: f32[]) -> f32[] {
  %keys = bf16[4,2,100,8]{3,2,1,0} get-tuple-element(%p), index=0
  %new = bf16[4,2,1,8]{3,2,1,0} get-tuple-element(%p), index=1
  %a = f32[4]{0} get-tuple-element(%p), index=2
  %b = s32[4]{0} get-tuple-element(%p), index=3
  %w = (f32[]) while(%p), condition=%c, body=%layer, metadata={op_name="f/layers/while"}
  %stored = bf16[4,2,100,8]{3,2,1,0} dynamic-update-slice(%keys, %new)
  %scores = f32[4,2,100]{2,1,0} dot(%new, %stored)
  MORE
  ROOT %r = (f32[4]{0:T(128)}, s32[4]{0}) all-reduce(%a, %b), to_apply=%add
}
ENTRY %main (p: f32[]) -> f32[] {
  %g = f32[999,8]{1,0} all-gather(%p)
  ROOT %w = (bf16[4,2,100,8]{3,2,1,0}) while(%p), body=%token, metadata={op_name="f/decode/while"}
}"""
CACHE, NEW = 2 * 4 * 2 * 100 * 8, 2 * 4 * 2 * 8


def loop_of(more=""):
    (loop,) = compiled_text.token_loops(compiled_text.CompiledText(PROGRAM.replace("MORE", more)))
    return loop


def test_collectives_are_counted_inside_the_token_loop_alone():
    found = [(c.operation, *map(str, c.results), c.times) for c in loop_of().collectives]
    assert found == [("all-gather", "bf16[8,8]", 1), ("all-reduce", "f32[4]", "s32[4]", 1)]
    assert compiled_text.CompiledText(PROGRAM).largest_array().bytes == 999 * 8 * 4


def test_a_slice_reads_its_part_and_a_write_in_place_reads_nothing():
    loop = loop_of()
    a_layer = 32 + 4 + 32  # Its slice of the weights, the index, and what it gathers.
    assert loop.bytes_read == a_layer + NEW + (NEW + CACHE) + 2 * 16
    assert (loop.cache_bytes_read, loop.cache_copies) == (CACHE, {})


def test_a_copy_of_the_cache_is_found_in_any_shape():
    loop = loop_of("%moved = bf16[4,2,8,100]{3,2,1,0} transpose(%stored), dimensions={0,1,3,2}")
    assert (loop.cache_bytes_read, loop.cache_copies) == (2 * CACHE, {"transpose": 1})


def test_a_program_without_a_token_loop_is_not_taken_for_a_clean_one():
    with pytest.raises(ValueError, match="no loop named decode"):
        compiled_text.token_loops(compiled_text.CompiledText(PROGRAM.replace("decode", "other")))


def test_plan_shows_the_program_that_samples_although_another_comes_first(monkeypatch):
    """So it is where the data writes some steps, and the student the rest."""
    texts = [compiled_text.CompiledText(x) for x in (PROGRAM.replace("decode", "other"), PROGRAM)]
    monkeypatch.setattr(slices, "devices", lambda _: [])
    monkeypatch.setattr(lowering, "programs", lambda *_: [lowering.Lowered(x, 0) for x in texts])
    monkeypatch.setattr(lowering, "account", lambda text: lowering.Account(1, text))
    account = plan._compiled(None, SimpleNamespace(bytes_per_device=1), slices.parse("v5e-1"), {})
    assert account.program is texts[1]
