import contextlib
import gc

import jax
import pytest

import opd_jax
from opd_jax.setup import devices
from tests import tiny
from tests.teacher_data.test_writing import greedy


def test_no_reply_goes_past_the_models_context(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def wordy(member, *_):
        ids = [*member.chat.tokenizer.encode("x" * 20), tiny.IM_END]
        yield lambda prompts, *_: [(ids, False)] * len(prompts)

    monkeypatch.setattr(devices, "responding", wordy)
    tokenizer = tiny.make_tokenizer("{{ messages[0].content }}{{ '>' if add_generation_prompt }}")
    model = tiny.save_model(tmp_path, tiny.make_model(max_position_embeddings=32), tokenizer)
    assert opd_jax.generate(model, ["a", "a" * 26]) == ["x" * 20, "x" * 5]
    with pytest.raises(opd_jax.UserError, match="32 tokens, which leaves no room"):
        opd_jax.generate(model, "a" * 31)


def test_generate_writes_what_transformers_does_and_frees_its_memory(pair):
    turns = [("user", "hi"), ("assistant", "yes?"), ("user", "is 7 odd?")]
    conversation = [{"role": role, "content": text} for role, text in turns]
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    texts = opd_jax.generate(
        pair.student,
        ["why", conversation, "2 + 2"],
        system_prompt="s",
        max_new_tokens=12,
        batch_size=2,
    )
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 10_000
    asked = [
        [{"role": "user", "content": "why"}],
        conversation,
        [{"role": "user", "content": "2 + 2"}],
    ]
    system = {"role": "system", "content": "s"}
    assert texts == [greedy(pair.student, [system, *messages], 12)[0] for messages in asked]


def test_generates_result_has_the_shape_of_its_prompts(pair, monkeypatch):
    @contextlib.contextmanager
    def echo(member, sampling, *_):
        def asked(ids):
            return member.chat.tokenizer.decode(ids).partition("user\n")[2].partition("<|")[0]

        yield lambda prompts, *_: [
            (member.chat.tokenizer.encode(f"{asked(ids)}{i}"), True)
            for ids in prompts
            for i in range(sampling.group_size)
        ]

    monkeypatch.setattr(devices, "responding", echo)
    assert opd_jax.generate(pair.student, "a") == "a0"
    assert opd_jax.generate(pair.student, [{"role": "user", "content": "a"}]) == "a0"
    assert opd_jax.generate(pair.student, ["a", "b"], samples=2) == [["a0", "a1"], ["b0", "b1"]]
    assert opd_jax.generate(pair.student, []) == []
    for prompts, options, message in [
        (["a", " "], {}, r"prompts\[1\] asks nothing"),
        (3, {}, "must be text"),
        ("a", {"top_p": 2}, "top_p is 2"),
    ]:
        with pytest.raises(opd_jax.UserError, match=message):
            opd_jax.generate(pair.student, prompts, **options)
