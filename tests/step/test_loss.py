"""The chunked loss and its hand-written backward pass, against autodiff of the dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import opd_jax
from opd_jax.config import schema
from opd_jax.ops import head, linear
from opd_jax.ops.distribution import Distribution
from opd_jax.text import masks
from tests import reference
from tests.step import stepping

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
    stepping.resize(monkeypatch, head_chunk=3)
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 3 * 704)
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

    objective = schema.Objective(student_temperature=0.8, teacher_temperature=1.3, **case)
    sampler_logprobs = student.at_token(events.ravel()).reshape(ids.shape)
    found, head_gradient = stepping.losses(
        objective,
        stepping.tables(TOKENS, STOPS, stop="merge"),
        stepping.Given(weight, hidden),
        stepping.Given(their_weight, their_hidden),
        stepping.rows(ids, np.full(ROWS, LENGTH), sampler_logprobs),
        weights,
    )
    assert float((weights * found.loss).sum()) == pytest.approx(float(expected), rel=1e-4)
    for got, wanted in zip((head_gradient, found.hidden_gradient_D), gradients, strict=True):
        assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize("chunk_tokens", [1, 3, 1000])
@pytest.mark.parametrize(("tokens", "k"), [(1500, 6), (4, 6)])
def test_topk_equals_pytorch_in_any_chunks_and_with_fewer_tokens_than_k(
    chunk_tokens, tokens, k, monkeypatch
):
    stepping.resize(monkeypatch, head_chunk=chunk_tokens)
    rng, temperature = np.random.default_rng(0), 0.8
    shapes = (1504, 8), (3, 7, 8), (1536, 12), (3, 7, 12), (3, 7)
    weight, hidden, teacher_weight, teacher_hidden, signed = (
        rng.normal(size=shape).astype(np.float32) for shape in shapes
    )
    teacher_weight[tokens:] *= 10  # Padding rows that would win if they were let in.
    weights, sampled = np.abs(signed), rng.integers(tokens, size=(3, 7))

    found, head_gradient = stepping.losses(
        schema.Objective(
            "topk", k, student_temperature=temperature, teacher_temperature=temperature
        ),
        masks.build_tables([b"x"] * tokens + [None] * (1500 - tokens), [0], schema.Mask()),
        stepping.Given(weight, hidden),
        stepping.Given(teacher_weight, teacher_hidden),
        stepping.rows(sampled, np.full(3, 7)),
        weights,
    )

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (weight, hidden)]
    ours = inputs[1] @ inputs[0][:tokens].T / temperature
    theirs = torch.tensor(teacher_hidden @ teacher_weight[:tokens].T).double() / temperature
    top = theirs.topk(min(k, tokens))
    expected = reference.kl(ours.gather(-1, top.indices), top.values)
    expected.backward(torch.tensor(weights))
    np.testing.assert_allclose(found.loss, expected.detach(), atol=2e-5)
    for gradient, tensor in zip((head_gradient, found.hidden_gradient_D), inputs, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-4)
    assert not np.delete(head_gradient, top.indices.ravel().numpy(), axis=0).any()
    sampled_logprobs = theirs.log_softmax(-1).gather(-1, torch.tensor(sampled)[..., None])[..., 0]
    np.testing.assert_allclose(found.teacher_logprob, sampled_logprobs, atol=2e-5)
