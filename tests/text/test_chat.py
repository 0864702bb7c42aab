import pytest
import tokenizers
import transformers

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.text import chat, vocabulary
from tests import tiny

QUESTION = [{"role": "user", "content": "hi"}]


def render(tokenizer, messages=QUESTION, **settings):
    form = chat.ChatFormat("student", tokenizer, schema.Model(**settings))
    return form.decode(form.encode([messages])[0])


@pytest.mark.parametrize("template", [tiny.BRACKETS, None])
def test_there_is_one_bos(template):
    assert render(tiny.make_tokenizer(template, adds_bos=True)).count("<|endoftext|>") == 1


def test_the_system_prompt_replaces_the_datas():
    messages = [{"role": "system", "content": "old"}, *QUESTION]
    text = render(tiny.make_tokenizer(tiny.BRACKETS), messages, system_prompt="new")
    assert text == "<|endoftext|>[system] new [user] hi [you]"


def test_template_arguments_reach_the_template():
    tokenizer = tiny.make_tokenizer()
    assert render(tokenizer).endswith("assistant\n")
    assert render(tokenizer, template_kwargs={"enable_thinking": False}).endswith("</think>")


def test_a_templates_own_complaint_is_passed_on():
    with pytest.raises(UserError, match="no system role"):
        render(tiny.make_tokenizer("{{ raise_exception('no system role') }}"))


def test_stop_ids_come_from_the_generation_config_and_the_tokenizer():
    tokenizer = tiny.make_tokenizer()
    assert chat.stop_ids(tokenizer, {"eos_token_id": [0, 7]}, {"eos_token_id": 9}) == [
        0,
        7,
        tiny.IM_END,
    ]
    assert chat.stop_ids(tokenizer, {}, {"eos_token_id": 0}) == [0, tiny.IM_END]


def test_byte_level_tokens_spell_their_text():
    tokenizer, text = tiny.make_tokenizer(), "think\tné \xad\x7f 数学 🙂<|im_end|>\n"
    table = vocabulary.token_bytes(tokenizer)
    assert b"".join(table[i] for i in tokenizer.encode(text)) == text.encode()
    assert sorted(table[:256]) == [bytes([byte]) for byte in range(256)]


def test_sentencepiece_tokens_spell_their_text():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁né": 0, "<0x0A>": 1, "x": 3}, []))
    backend.decoder = tokenizers.decoders.Metaspace()
    table = vocabulary.token_bytes(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert table == [" né".encode(), b"\n", None, b"x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_thinkng": False}, "Did you mean enable_thinking"),
        ({"tools": []}, "Remove it"),
        ({"enable_thinking": "no"}, "True or False"),
    ],
)
def test_an_argument_that_the_template_would_ignore_is_refused(arguments, message):
    form = chat.ChatFormat(
        "student", tiny.make_tokenizer(), schema.Model(template_kwargs=arguments)
    )
    with pytest.raises(UserError, match=message):
        form.check_template()


@pytest.mark.parametrize("strip", [False, True])
def test_a_template_that_opens_the_reasoning(strip):
    tokenizer = tiny.make_tokenizer("{{ messages[0].content }}:<think>\n\n")
    own = chat.ChatFormat("teacher", tokenizer, schema.Model(strip_think=strip))
    (ids,) = own.encode([[{"role": "user", "content": "<think>"}]])
    assert own.decode(ids) == ("<think>:" if strip else "<think>:<think>\n")
    assert own.opens_think != strip
