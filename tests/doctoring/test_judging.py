"""Findings that no tiny model shows, from scores that are written down."""

import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.doctoring import cases, distributions, forbidden
from opd_jax.doctoring.case import Response
from tests import tiny

TOKENIZER = tiny.make_tokenizer()


def open_case(ward, changes):
    settings = validation.resolve(opd_jax.load_config(overrides=ward.overrides(changes=changes)))
    return cases.open_all(settings, ward.folder / "none")[0][0]


def response(text, at, stop_gap=0.0):
    """The teacher forbids the token at one position."""
    ids = [*TOKENIZER.encode(text), tiny.IM_END]
    gaps = 20.0 * (np.arange(len(ids)) == at % len(ids))
    scores = {"gap": gaps, "teacher_logprobs": -gaps, "student_logprobs": 0 * gaps}
    scores |= {"is_trained": gaps >= 0, "stop_gap": stop_gap + 0 * gaps}
    return Response(0, None, ids, False, text, scores=scores | {"favourite": np.array(ids) * 0})


@pytest.mark.parametrize(
    ("texts", "at", "kind", "fix"),
    [
        (["a\x1bb"] * 4, 1, "forbidden_tokens", {"mask.tokens": ["z", "\x1b"]}),
        (["a*b**"] * 4, 1, "forbidden_tokens", None),
        (["a8b"] * 4, 1, "forbidden_tokens", None),
        (["a*b"] * 2, 1, "forbidden_tokens", None),
        (["a<answer>"] * 4, 3, "split_marker", {"mask.strings": ["<answer>"]}),
        (["a", "b", "c", "d"], 0, "opening", {}),
        (["a"] * 4, -1, "early_stop", {"mask.stop": "mask"}),
    ],
)
def test_a_forbidden_token_is_traced_to_its_cause(ward, texts, at, kind, fix):
    case = open_case(ward, {"mask.tokens": ("z",)})
    (found,) = forbidden.check(case, [response(text, at, 20.0) for text in texts], True)
    assert (found.kind, found.fix) == (kind, fix or {}) and found.message.isprintable()
    assert found.severity == ("info" if fix is None else "warning")


@pytest.mark.parametrize(("late_gap", "share", "is_fault"), [(1.5, 0.8, True), (0.9, 0.6, False)])
def test_late_gaps_and_negative_rewards(ward, late_gap, share, is_fault):
    changes = {"objective.name": "sampled", "objective.gamma": 0.5}
    stretches = [(0, 0.5), (16, 0.4), (64, 0.4), (256, late_gap)]
    compared = dict.fromkeys(("kl", "agreement", "overlap"), 0.9)
    compared |= dict.fromkeys(("student_mass_on_overlap", "teacher_mass_on_overlap"), 0.9)
    compared |= {"negative_reward": share, "most_rewarded": []}
    compared["gap_by_position"] = [
        {"from": start, "mean_absolute": gap, "tokens": 200, "responses": 16}
        for start, gap in stretches
    ]
    found = distributions.check(open_case(ward, changes), compared)
    assert [finding.fix for finding in found if finding.severity == "warning"] == is_fault * [
        {"objective.name": "topk", "objective.gamma": 0.0},
        {"rollout.max_new_tokens": 256},
    ]
