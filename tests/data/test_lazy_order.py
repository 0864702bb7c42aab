"""Large data sets: tokenised as needed, in an order that depends on the seed and the step alone."""

import threading

import pytest
import tokenizers

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading, orders, problem_table
from opd_jax.data.examples import prompt_pair
from opd_jax.data.problem import Problem
from opd_jax.data.prompt_set import PromptSet
from opd_jax.text.chat import ChatFormat
from tests import tiny

# With a token a character, a fifth of these are over the limit of 40.
TEXTS = [f"{number}{'x' * (45 if number % 5 == 0 else number % 30)}" for number in range(100)]
USABLE = sorted(text for text in TEXTS if len(text) <= 40)


@pytest.fixture(autouse=True)
def _hundreds_are_many(monkeypatch):
    monkeypatch.setattr(problem_table, "SMALL", 10)
    monkeypatch.setattr(orders, "_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(orders, "_ROWS_IN_DIGEST", 4)
    monkeypatch.setattr(orders, "_LARGEST_PROMPTS", 4)


def prompt_set(problems=TEXTS, *, seed=0, holdout=0, limit=40, chat=None, resumed=None):
    settings = schema.Settings(
        seed=seed,
        data=schema.Data(holdout=holdout, max_prompt_tokens=limit),
        rollout=schema.Sampling(prompts=4),
    )
    if isinstance(problems[0], str):
        problems = [Problem.from_text(text) for text in problems]
    chat = chat or ChatFormat("student", tiny.make_tokenizer(None), schema.Model())
    return PromptSet(problems, chat, chat, settings, resumed)


def texts(prompts, steps):
    return [example.problem.text for step in steps for example in prompts.for_step(step)]


def test_each_epoch_sees_every_usable_prompt_once_in_one_shape():
    prompts = prompt_set()
    first, second = texts(prompts, range(1, 21)), texts(prompts, range(21, 41))
    assert sorted(first) == sorted(second) == USABLE and first != second
    assert prompts.skipped == 20
    batches = [prompt_pair(prompts.for_step(step), prompts.longest) for step in range(1, 21)]
    assert {batch.student[0].shape for batch in batches} == {(4, 40)}


@pytest.mark.parametrize("step", [1, 9, 20, 47])
def test_a_resumed_run_finds_the_same_step(step):
    unbroken, resumed = prompt_set(holdout=3), prompt_set(holdout=3)
    texts(unbroken, range(1, step))
    assert resumed.for_step(step) == unbroken.for_step(step)
    assert (resumed.skipped, resumed.digest()) == (unbroken.skipped, unbroken.digest())
    assert prompt_set(holdout=3, seed=1).for_step(step) != unbroken.for_step(step)


def test_held_out_prompts_never_train_even_under_another_system_message():
    user_turns = [{"role": "user", "content": text} for text in TEXTS]
    problems = [
        Problem(({"role": "system", "content": system}, turn))
        for system in "aab"
        for turn in user_turns
    ]
    chat = ChatFormat("student", tiny.make_tokenizer(None), schema.Model(system_prompt="s"))
    prompts = prompt_set(problems, holdout=5, chat=chat)
    heldout = {example.problem.text for example in prompts.heldout}
    assert len(prompts.heldout) == 5
    assert set(texts(prompts, range(1, 61))) == set(USABLE) - heldout


def test_outliers_and_a_high_limit_do_not_set_the_padding():
    prompts = prompt_set([*TEXTS, "y" * 5000], limit=2048)
    assert 47 <= prompts.longest[0] <= 56 and prompts.skipped == 1


def test_a_template_that_repeats_the_problem_is_allowed_for():
    twice = tiny.make_tokenizer("{{ messages[0].content * 2 }}")
    prompts = prompt_set(limit=80, chat=ChatFormat("student", twice, schema.Model()))
    assert sorted(texts(prompts, range(1, 21))) == USABLE


def test_a_prompt_with_more_tokens_than_bytes_never_overflows_the_padding():
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    prompts = prompt_set(
        [*TEXTS, "\ufdfa" * 2], chat=ChatFormat("student", tokenizer, schema.Model())
    )
    assert set(texts(prompts, range(1, 22))) == set(USABLE)


def test_a_source_is_tokenised_only_as_needed_and_ahead_of_the_step(tmp_path, monkeypatch):
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": str(n), "answer": n} for n in range(999)]
    )
    encode, threads = ChatFormat.prompt_ids, []

    def recording(chat, conversations):
        threads.extend([threading.current_thread()] * len(conversations))
        return encode(chat, conversations)

    monkeypatch.setattr(ChatFormat, "prompt_ids", recording)
    prompts = prompt_set(loading.load(schema.Data(str(path), template="{problem}, {problem}?")))
    assert len(threads) < 20
    threads.clear()
    for example in prompts.for_step(1):
        number = example.problem.answer
        assert example.problem.messages[0]["content"] == f"{number}, {number}?"
    prompts._order._worker.shutdown()
    assert len(threads) == 2 * 2 * 4 and threading.current_thread() not in threads


def test_the_digest_changes_with_any_prompt_and_with_the_tokenizer():
    other = ChatFormat("student", tiny.make_tokenizer(None, adds_bos=True), schema.Model())
    variants = [prompt_set(), prompt_set([*TEXTS[:-1], "99" + "z" * 9]), prompt_set(chat=other)]
    assert len({prompts.digest() for prompts in variants}) == 3


def test_a_run_that_was_tokenised_at_the_start_resumes_as_it_began():
    # Recorded from version 0.1.0, which tokenised every data set at the start.
    digest = "ba7a070d06bf4033c3961408c93e286777b12001616a2ad14acc71b4b1745dfc"
    prompts = prompt_set(holdout=2, resumed=digest)
    assert (prompts.digest(), prompts.longest, prompts.skipped) == (digest, (31, 31), 20)
    assert [example.problem.text.rstrip("x") for example in prompts.heldout] == ["63", "7"]
    assert [text.rstrip("x") for text in texts(prompts, [30])] == ["82", "6", "52", "83"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"problems": [text * 50 for text in TEXTS]}, "Raise data.max_prompt_tokens"),
        ({"problems": [text * 50 for text in TEXTS], "holdout": 2}, "Raise data.max_prompt_tokens"),
        ({"problems": list("abc") * 9, "holdout": 3}, "nothing to train on.*3 distinct"),
    ],
)
def test_data_with_nothing_to_train_on_is_refused(options, complaint):
    with pytest.raises(UserError, match=complaint):
        prompt_set(**options)
