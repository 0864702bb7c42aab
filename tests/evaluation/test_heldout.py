import pytest

import opd_jax
from opd_jax.evaluation.scores import repeated_tokens
from tests import reference, tiny


@pytest.mark.parametrize(
    ("ids", "expected"), [([1], 0), ([1, 2, 3, 1, 2], 0), ([1, 2, 3, 1, 2, 3, 1], 2), ([7] * 6, 3)]
)
def test_repetition(ids, expected):
    assert repeated_tokens(ids) == expected


def test_eval_kl_is_the_exact_reverse_kl_before_and_after(pair, tmp_path):
    # Five prompts in batches of three, so the last batch is padded.
    changes = {
        "steps": 3,
        "eval.every": 2,
        "eval.samples": 3,
        "data.holdout": 5,
        "mask.stop": "mask",
    }
    result = opd_jax.train(pair.config(changes | {"rollout.temperature": 0.7}), tmp_path)

    logged = {row["step"]: row["eval/kl"] for row in result.metrics if "eval/kl" in row}
    assert list(logged) == [0, 2, 3]
    teacher = reference.load(pair.teacher)
    for step, folder in ((0, pair.student), (3, result.export_path)):
        rows, student = (
            tiny.read_jsonl(tmp_path / f"eval/{step}/holdout.jsonl"),
            reference.load(folder),
        )
        assert (len(rows), len({row["problem"] for row in rows})) == (15, 5)
        total = sum(
            reference.kl(*reference.both_logits(student, teacher, row)).sum() for row in rows
        )
        tokens = sum(len(row["response_ids"]) for row in rows)
        assert logged[step] == pytest.approx(total.item() / tokens, rel=1e-4)
