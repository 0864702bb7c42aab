"""Every response of a tiny model, to see which estimator has the sequence-level gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.text import masks
from opd_jax.types import Prompts
from tests import reference, tiny
from tests.step import stepping

TOKENS, STOP, CAP, PROMPT = 3, 2, 3, [0, 1]
RESPONSES = [
    list(ids)
    for length in range(1, CAP + 1)
    for ids in itertools.product(range(TOKENS), repeat=length)
    if STOP not in ids[:-1] and (ids[-1] == STOP or length == CAP)
]


def logprobs(model, ids):
    return reference.logits(model, PROMPT, ids).log_softmax(-1)[range(len(ids)), ids]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [
        tiny.save_model(
            tmp_path_factory.mktemp("model"),
            tiny.make_model(
                "llama", seed, vocab_size=TOKENS, eos_token_id=STOP, num_hidden_layers=1
            ),
        )
        for seed in (1, 2)
    ]


def expected_gradient(models, objective):
    """Over all responses, of a step on one. With beta1 = 0, Adam's mean is the gradient."""
    student, teacher = map(tiny.load_decoder, models)
    settings = schema.Settings(
        objective=objective,
        rollout=schema.Sampling(prompts=1, group_size=1, max_new_tokens=CAP),
        optimizer=schema.Optimizer(beta1=0.0, clip_norm=0.0),
    )
    tables = masks.build_tables([b"a", b"b", b"."], [STOP], schema.Mask())
    prompts = Prompts(jnp.array([PROMPT]), jnp.array([len(PROMPT)]))

    @jax.jit
    def gradient(ids, length, sampler_logprobs):
        rows = stepping.rows(ids[None], length[None], sampler_logprobs[None])
        return stepping.learned(settings, student, teacher, tables, prompts, rows).adam.mu

    sampler, total = reference.load(models[0]), optax.tree.zeros_like(student)
    for ids in RESPONSES:
        own = logprobs(sampler, ids).detach().numpy()
        padded_ids, padded = (np.pad(x, (0, CAP - len(ids))) for x in (ids, own))
        total = optax.tree.add_scale(
            total, np.exp(own.sum()), gradient(padded_ids, len(ids), padded)
        )
    return weights.by_name(total)


@pytest.mark.parametrize(
    ("gamma", "reduction", "exact"),
    [(1.0, "sum", True), (0.0, "sum", False), (1.0, "token", False)],
)
def test_only_gamma_1_with_sums_has_the_sequence_level_gradient(models, gamma, reduction, exact):
    student, teacher = map(reference.load, models)
    log_p, log_q = (
        torch.stack([logprobs(m, ids).sum() for ids in RESPONSES]) for m in (student, teacher)
    )
    assert log_p.exp().sum().item() == pytest.approx(1)
    (log_p.exp() @ (log_p - log_q.detach())).backward()
    wanted = {name: weight.grad.numpy() for name, weight in student.named_parameters()}

    got = expected_gradient(models, schema.Objective("sampled", reduction=reduction, gamma=gamma))

    errors, shape = [], tiny.load_decoder(models[0]).architecture
    for name, gradient in got.items():
        (theirs,) = (wanted[own] for own in weights.hugging_face_names(name, shape))
        errors.append(np.linalg.norm(gradient.ravel() - theirs.ravel()) / np.linalg.norm(theirs))
    assert max(errors) < 1e-4 if exact else min(errors) > 0.05
