import contextlib

import pytest

import opd_jax
from opd_jax.evaluation.responses import Response
from opd_jax.training import author
from tests import tiny


def test_no_reply_goes_past_the_models_context(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def wordy(member, settings):
        ids = [*member.chat.tokenizer.encode("x" * 20), tiny.IM_END]
        yield lambda examples, *_: [Response(example, ids, False) for example in examples]

    monkeypatch.setattr(author, "loaded", wordy)
    tokenizer = tiny.make_tokenizer("{{ messages[0].content }}{{ '>' if add_generation_prompt }}")
    model = tiny.save_model(tmp_path, tiny.make_model(max_position_embeddings=32), tokenizer)
    assert opd_jax.generate(model, ["a", "a" * 26]) == ["x" * 20, "x" * 5]
    with pytest.raises(opd_jax.UserError, match="32 tokens, which leaves no room"):
        opd_jax.generate(model, "a" * 31)
