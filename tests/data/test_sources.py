import json
import os
import re

import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.data.problem import Problem
from tests import tiny

CLEAN = (
    '{"prompt": "Größe\u2028?", "answer": "070"}\n'
    '{"question": "b", "answer": 2.50}\n'
    '{"prompt": "c", "answer": 0}\n'
)
EXPECTED = [Problem.from_text(*row) for row in [("Größe\u2028?", "070"), ("b", "2.50"), ("c", "0")]]
USER = {"role": "user", "content": "q"}


def load(tmp_path, content, template=""):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return loading.load(schema.Data(source=str(path), template=template))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n \n\n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace('"prompt"', '"Prompt"'),
        *(CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["a"]', "not a JSON object"),
        (b'{"text": "a"}', "no prompt .*text"),
        (b'{"prompt": " "}', "no text"),
        (b'{"prompt": []}', "no text"),
        (b'{"prompt": 5}', "must be text"),
        (b'{"prompt": [{"role": "user"}]}', "must be text"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (rb'{"prompt": "\ud83d"}', "half of a character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "row",
)
def test_a_broken_row_gets_its_file_and_line(tmp_path, row, complaint):
    with pytest.raises(UserError, match=f"data.jsonl, line 3: .*{complaint}"):
        load(tmp_path, b'{"prompt": "fine"}\n\n' + row)


def test_a_final_assistant_message_is_the_answer_and_not_the_prompt(tmp_path):
    row = {"prompt": [USER, {"role": "assistant", "content": "secret"}]}
    assert load(tmp_path, json.dumps(row)) == [Problem((USER,), "secret")]


def test_the_template_wraps_the_last_user_message_and_keeps_braces(tmp_path):
    earlier = [USER, {"role": "assistant", "content": "a"}]
    row = {"prompt": [*earlier, {"role": "user", "content": r"\1 {prompt}"}]}
    (problem,) = load(tmp_path, json.dumps(row), r"{problem} in \boxed{}")
    assert problem.messages == (*earlier, {"role": "user", "content": r"\1 {prompt} in \boxed{}"})


@pytest.mark.parametrize(
    ("name", "solve"),
    [("sums", lambda a, b: a + b), ("word_problems", lambda n, each, sold: n * each - sold)],
)
def test_builtin_problems_are_distinct_and_have_the_right_answers(name, solve):
    problems = loading.load(schema.Data(source=f"builtin:{name}"))
    answers = {problem.messages[0]["content"]: int(problem.answer) for problem in problems}
    assert len(answers) == len(problems) > 1000
    for text, answer in answers.items():
        assert solve(*map(int, re.findall(r"\d+", text))) == answer > 0


def test_gsm8k_loads_as_it_is():
    problems = loading.load(
        schema.Data(source=str(tiny.shared_file("data/gsm8k-train-2000.jsonl")))
    )
    assert len(problems) == 2000
    assert problems[0].messages[0]["content"].startswith("Natalia")


def test_a_pipe_is_read_whole():
    reader, writer = os.pipe()
    os.write(writer, CLEAN.encode())
    os.close(writer)
    assert loading.load(schema.Data(source=f"/dev/fd/{reader}")) == EXPECTED
    os.close(reader)
