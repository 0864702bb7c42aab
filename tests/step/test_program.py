"""What the compiled step holds, and what it never does."""

import math
import re
import types

import jax
import jax.numpy as jnp
import pytest

from opd_jax.config import schema
from opd_jax.models import families
from opd_jax.ops import backends
from tests import tiny
from tests.step import stepping

VOCABULARY, ROWS, LENGTH = 40_960, 4, 2048


OBJECTIVES = [
    schema.Objective("topk"),
    pytest.param(schema.Objective("topk_tail_bucket", support="union"), marks=pytest.mark.slow),
    pytest.param(schema.Objective("sampled", gamma=0.5), marks=pytest.mark.slow),
    pytest.param(schema.Objective("jsd"), marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=OBJECTIVES, ids=lambda objective: objective.name)
def lowered(request):
    settings = schema.Settings(
        objective=request.param,
        rollout=schema.Sampling(prompts=2, group_size=2, max_new_tokens=LENGTH, top_k=20),
        train=schema.Train(microbatch_tokens=ROWS * LENGTH, remat=True),
    )
    model = families.architecture(tiny.make_model(vocab_size=VOCABULARY).config.to_dict(), "m")
    return stepping.lowered(settings, model, "bfloat16")


def test_no_array_is_as_large_as_one_responses_logits(lowered):
    compiled = lowered.compile()
    shapes = re.findall(r"\b(?:f32|bf16|s32|pred)\[([\d,]+)\]", compiled.as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert VOCABULARY < largest <= LENGTH * VOCABULARY / 4
    # Half of what the logits would take in float32.
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * ROWS * LENGTH * VOCABULARY


def test_the_vocabulary_is_never_sorted(lowered):
    text = lowered.as_text()
    sorted_sizes = re.findall(r"chlo\.top_k\(.*?: tensor<(?:\d+x)*(\d+)xf32>", text)
    sorted_sizes += re.findall(r"(?s)stablehlo\.sort.*?\}\) : \(tensor<(?:\d+x)*(\d+)x\w+>", text)
    assert 0 < max(map(int, sorted_sizes)) <= VOCABULARY / 10


def test_the_host_is_never_called(lowered):
    assert not re.search("callback|infeed|outfeed", lowered.as_text())


def test_bfloat16_compute_keeps_float32_state_and_losses(lowered):
    state, (outputs, _) = lowered.out_info
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert outputs.updates.loss.dtype == jnp.float32
    assert re.search(r"dot_general.*xbf16>, tensor<\S*xbf16>", lowered.as_text())


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"platform": "cpu"}, "float32"),
        ({"platform": "tpu"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "10.0"}, "bfloat16"),
    ],
)
def test_auto_precision(device, expected):
    assert backends.compute_dtype(schema.Precision(), types.SimpleNamespace(**device)) == expected
