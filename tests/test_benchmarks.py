"""The benchmarks' own peer computes the loss that it stands for."""

import pytest
import torch

from benchmarks import pytorch_side, random_models, workloads
from tests import reference


def test_the_plain_step_has_the_top_k_loss_of_unpadded_rows(tmp_path):
    random_models.write_narrow(tmp_path, 512, (32, 48))
    pair = workloads.random_pair(tmp_path, group_size=1, new_tokens=3)
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    prompts = pytorch_side.prompts(pair)
    ids = pytorch_side.generate(student, pair, prompts)
    real = torch.nn.functional.pad(prompts["attention_mask"], (0, 3), value=1)
    assert not real.all()

    losses = []
    for row, is_real in zip(ids, real.bool(), strict=True):
        ours, theirs = (model(row[None, is_real]).logits[0, -4:-1] for model in (student, teacher))
        support = theirs.argsort(descending=True)[:, :32]
        p, q = (
            torch.distributions.Categorical(logits=x.gather(1, support)) for x in (ours, theirs)
        )
        losses.append(torch.distributions.kl_divergence(p, q))
    actual = pytorch_side.loss(student, teacher, ids, real, 3)
    assert actual.item() == pytest.approx(torch.cat(losses).mean().item(), rel=1e-3)
    assert pytorch_side.measure(pair, 2, microbatch_rows=1)["tokens_per_step"] == [6, 6]
