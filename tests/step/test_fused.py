"""The chunked loss and its hand-written backward pass, against autodiff of the dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opd_jax
from opd_jax.config import schema
from opd_jax.objectives import inputs
from opd_jax.objectives import recipe
from opd_jax.objectives import inputs
from opd_jax.ops import chunks, head, linear
from opd_jax.ops.distribution import Distribution
from opd_jax.step import fused, loss
from opd_jax.text import masks
from opd_jax.types import Targets

TOKENS, ROWS, LENGTH, STOPS = 700, 3, 7, [5, 2, 600]


@opd_jax.objective("support", "normalisers", "tail", "entropy", "sampled", "position")
def everything(x):
    terms = jnp.exp(x.log_p_hat) @ x.log_q + x.log_p_tail * x.log_q_tail + x.log_p_sampled
    return (terms + x.student_entropy * x.teacher_entropy) * (x.position + 1) / x.length


CASES = [
    *({"name": name} for name in (*schema.OBJECTIVES, everything)),
    {"name": "topk", "support": "student", "add_sampled": True},
    {"name": "topk", "support": "intersection", "k": 60},
    {"name": "topk_tail_bucket", "add_sampled": True},
    {"name": everything, "support": "union"},
]


def merged(logits):
    """The real tokens' logits, with the stop tokens as one."""
    event = jax.nn.logsumexp(logits[..., STOPS], axis=-1)
    return logits[..., :TOKENS].at[..., STOPS].set(-jnp.inf).at[..., STOPS[0]].set(event)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_dense_form(case, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 9)
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 9 * 704)
    monkeypatch.setattr(head, "_CHUNK_LOGITS_PER_WIDTH", 0)
    monkeypatch.setattr(linear, "_OUTPUT_BLOCK", 300)
    rng, case = np.random.default_rng(0), {"k": 5} | case
    shapes = (704, 8), (ROWS, LENGTH, 8), (768, 6), (ROWS, LENGTH, 6)
    weight, hidden, their_weight, their_hidden = (
        jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes
    )
    # Padding rows and stop tokens that are likely, so that a slip with either shows.
    weight, their_weight = (w.at[np.r_[STOPS, TOKENS:704]].mul(2) for w in (weight, their_weight))
    ids = rng.choice([*STOPS, *range(50, 60)], size=(ROWS, LENGTH))
    events = np.where(np.isin(ids, STOPS), STOPS[0], ids)
    weights = rng.uniform(size=ids.shape).astype(np.float32)
    teacher_logits = merged(their_hidden @ their_weight.T / 1.3)

    def dense(weight, hidden, teacher_logits):
        logits = merged(hidden @ weight.T / 0.8)
        losses = opd_jax.token_loss(
            student_logits=logits, teacher_logits=teacher_logits, tokens=events, **case
        )
        return (weights * losses).sum(), Distribution.of(logits.reshape(-1, TOKENS))

    (expected, student), gradients = jax.jit(jax.value_and_grad(dense, (0, 1), has_aux=True))(
        weight, hidden, teacher_logits
    )

    settings = schema.Settings(objective=schema.Objective(**{"name": "topk"} | case))
    chosen = recipe.from_settings(settings.objective)
    tables = masks.build_tables([b"x"] * TOKENS, STOPS, schema.Mask(stop="merge"))

    def summarise(logits, tokens):
        support = inputs.choose(
            settings.objective,
            student_MV=None,
            teacher_MV=logits,
            tokens_M=tokens,
            is_compared_V=tables.is_compared_V,
        )
        return inputs.summarise(chosen.needs, Distribution.of(logits), support, tokens)

    @jax.jit
    def in_chunks(weight, hidden, teacher_logits, their_weight):
        ours, theirs = (
            head.make_head(w, tables.is_token_V, jnp.float32, tables.merged_stops_E)
            for w in (weight, their_weight)
        )
        targets = Targets(hidden_TD=their_hidden)
        if not chosen.needs_both_heads:
            targets, theirs = chunks.map_positions(summarise, teacher_logits, events, limit=7), None
        sampler_logprobs = student.at_token(events.ravel()).reshape(ids.shape)
        rows = loss.Rows(None, ids, jnp.full(ROWS, LENGTH), sampler_logprobs, weights > 0, targets)
        head_sum = jax.new_ref(jnp.zeros_like(weight))
        objective = fused.FusedLoss(chosen, tables, ours, 0.8, theirs, 1.3)
        sums, _, cotangent = loss.with_gradients(
            objective, head_sum, hidden, rows, weights, settings
        )
        return sums.loss, (head_sum[...], cotangent)

    value, actual = in_chunks(weight, hidden, teacher_logits, their_weight)
    assert float(value) == pytest.approx(float(expected), rel=1e-4)
    for got, wanted in zip(actual, gradients, strict=True):
        assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()
