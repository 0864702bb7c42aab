"""The paper's token mismatch, on the real Qwen vocabulary."""

import base64
import importlib.util
from pathlib import Path

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.objectives import weighting
from opd_jax.text import masks
from tests.step import stepping

WRITTEN = [b"<", b"think", b">", b" x", b" ", b"<", b" ", b"3", b"<|im_end|>"]
MARKER, LESS_THAN = slice(3), 5


@pytest.fixture(scope="module")
def tokens():
    file = Path(importlib.util.find_spec("dashscope").origin).parent / "resources/qwen.tiktoken"
    base = [base64.b64decode(line.split()[0]) for line in file.read_text().splitlines()]
    return [*base, b"<|endoftext|>", b"<|im_start|>", b"<|im_end|>"]


def logits_preferring(tokens, pieces):
    logits = np.tile(np.linspace(0, -1, len(tokens), dtype=np.float32), (len(pieces), 1))
    logits[range(len(pieces)), [tokens.index(piece) for piece in pieces]] = 20
    return logits


@pytest.mark.parametrize("name", ["sampled", "reverse_kl"])
@pytest.mark.parametrize("preset", ["", ":sampled_mask"])
def test_masking_removes_the_distortion_and_spares_a_real_less_than(tokens, name, preset):
    ids = np.array([tokens.index(piece) for piece in WRITTEN])
    student = logits_preferring(tokens, WRITTEN)
    # The teacher would write the same marker in other tokens. Its only real doubt is `<` or `>`.
    teacher = logits_preferring(tokens, [b"<th", b"ink", *WRITTEN[2:]])
    teacher[LESS_THAN, tokens.index(b">")] = 20

    def losses(student):
        return opd_jax.token_loss(name, student_logits=student, teacher_logits=teacher, tokens=ids)

    per_token = np.asarray(losses(student))
    assert per_token[:2].min() > 19
    assert per_token[LESS_THAN] == pytest.approx(np.log(2), abs=0.01)
    assert per_token[MARKER].sum() > 0.95 * per_token.sum()

    mask = validation.resolve(opd_jax.load_config(f"configs/math.py{preset}")).mask
    tables = masks.build_tables(tokens, [ids[-1]], mask)
    kept = masks.loss_mask(tables, stepping.rows(ids[None], np.array([len(ids)])), top_entropy=1)
    weights = weighting.token_weights(kept, "sum", 1)[0]
    assert weights @ per_token == pytest.approx(np.log(2), abs=0.01)
    gradient = jax.grad(lambda student: weights @ losses(student))(student)
    assert not gradient[:2].any()
    assert gradient[LESS_THAN, ids[LESS_THAN]] > 0 or name == "reverse_kl"
    assert gradient[LESS_THAN].any()
