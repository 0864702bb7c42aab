"""Privileged text and responses, from a row to each model's ids."""

import csv
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import encoding, examples, loading, orders, problem_table
from opd_jax.data.problem import Problem
from opd_jax.data.prompt_set import PromptSet
from opd_jax.data.response_rows import ResponseRows
from opd_jax.text.chat import ChatFormat
from tests import tiny

ROLES = {"u": "user", "a": "assistant", "s": "system", "t": "tool"}
THINKING = tiny.CHATML + "<think>\n{{ '' }}"


def said(*turns):
    return [{"role": ROLES[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture
def load(tmp_path):
    def load(rows, responses=True, **keys):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return loading.load(schema.Data(str(path), **keys), responses=responses)

    return load


@pytest.fixture(params=[False, True], ids=["eager", "lazy"])
def is_lazy(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(problem_table, "SMALL", 1)
        monkeypatch.setattr(orders, "_LARGEST_PROMPTS", 2)
    return request.param


def chat(template=tiny.CHATML, wrapping="", **options):
    tokenizer = tiny.make_tokenizer(template, **options)
    return ChatFormat("teacher", tokenizer, schema.Teacher(template=wrapping))


def prompt_set(problems, wrapping="", holdout=0):
    settings = schema.Settings(data=schema.Data(holdout=holdout))
    student = ChatFormat("student", tiny.make_tokenizer(), schema.Model())
    return PromptSet(problems, student, chat(wrapping=wrapping), settings)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": " r\n"}, [" r\n"]),
        ({"prompt": "q", "Output": 2}, ["2"]),
        ({"prompt": "q", "response": ["r", "", "s"]}, ["r", "s"]),
        ({"prompt": "q", "response": "['r', 's']"}, ["['r', 's']"]),
        ({"prompt": "q", "response": '[{"from": "Oslo"}]'}, ['[{"from": "Oslo"}]']),
        ({"prompt": "q", "response": json.dumps(said("a r"))}, ["r"]),
        ({"prompt": said("u q"), "completion": said("a r")}, ["r"]),
        ({"prompt": said("u q"), "completion": said("a r", "t 3", "a s")}, ["r"]),
        ({"prompt": "q", "messages": said("s hi", "u q", "a r", "u more", "a s")}, ["r"]),
        ({"messages": said("u first", "a s", "u q", "a r")}, ["r"]),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
            ["r"],
        ),
    ],
)
def test_responses_as_data_sets_hold_them(load, row, expected):
    assert [(p.text, p.response) for p in load([row])] == [("q", text) for text in expected]
    assert [p.response for p in load([row], responses=False)] == [None]


def test_every_turn_gives_each_reply_its_own_prompt(load):
    row = {"messages": said("u 1", "a one", "u 2", "a two", "u 3")}
    found = [(list(p.messages), p.response) for p in load([row], every_turn=True)]
    assert found == [(said("u 1"), "one"), (said("u 1", "a one", "u 2"), "two")]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "q", "solution": "r"}, {}, "line 1: there is no response.*data.response_key"),
        ({"prompt": "q", "response": " "}, {}, "there is no response"),
        ({"messages": said("a hello", "u q")}, {}, "there is no response"),
        ({"prompt": "q", "messages": said("u other", "a r")}, {}, "there is no response"),
        ({"messages": said("u q", "a r")}, {"response_key": "text"}, '"text" holds no response'),
        ({"prompt": "q", "response": "r"}, {"privileged_key": "hint"}, '"hint" has no value'),
    ],
)
def test_a_row_without_its_column_is_broken(load, row, keys, message):
    with pytest.raises(UserError, match=message):
        load([row], **keys)
    good = {"prompt": "p", "response": "r", "text": "r", "hint": 0}
    assert [p.text for p in load([row, good], skip_broken_rows=True, **keys)] == ["p"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_both_columns_are_whole_in_every_format(tmp_path, suffix, is_lazy):
    rows = [
        {"prompt": f"q{i}", "Solution": f"é = {i}\n#### {i}", "meta": {"hint": i}} for i in range(3)
    ]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        tiny.write_jsonl(path, rows)
    data = schema.Data(
        str(path), "Q: {problem}", privileged_key="meta.hint", response_key="solution"
    )
    assert list(loading.load(data, responses=True)) == [
        Problem(tuple(said(f"u Q: q{i}")), str(i), None, str(i), f"é = {i}\n#### {i}")
        for i in range(3)
    ]


def test_other_responses_to_a_prompt_are_no_duplicates_and_are_held_out_with_it(
    load, caplog, is_lazy
):
    rows = [{"prompt": f"q{i}", "response": text} for i in range(5) for text in "abc"]
    assert len(load(rows)) == 15 and "duplicates" not in caplog.text
    problems = load(rows * 2, drop_duplicates=True)
    prompts = prompt_set(problems, holdout=2)
    assert len(problems) == 15 and len(prompts.training) == 9
    assert not {e.problem.text for e in prompts.heldout} & {
        e.problem.text for e in prompts.training
    }


def test_only_the_teacher_reads_privileged_text_and_braces_stay_text():
    problem = Problem(tuple(said("u a", "a b", "u {privileged}?")), privileged="\\1 {problem}")
    student = ChatFormat("student", tiny.make_tokenizer(None), schema.Model())
    teacher = chat(None, "{question} \\boxed{} {privileged}")
    (example,) = examples.tokenise([problem], student, teacher)
    assert student.decode(example.student_ids) == "a\n\nb\n\n{privileged}?"
    assert teacher.decode(example.teacher_ids) == "a\n\nb\n\n{privileged}? \\boxed{} \\1 {problem}"
    without = Problem(problem.messages)
    assert encoding.prompts(teacher, [without]) == [list(example.student_ids)]
    wrapping = chat(None, "<{problem}>")
    assert wrapping.decode(encoding.prompts(wrapping, [Problem.from_text("q")])[0]) == "<q>"


def test_the_padding_holds_the_teachers_prompts(load, is_lazy):
    # The longest for the teacher has neither the largest problem nor the largest hint.
    sizes = [(90, 1), (89, 1), (1, 90), (1, 89), (80, 80), (79, 79), (78, 78), (2, 2)]
    rows = [{"prompt": "x" * a, "hint": "y" * b} for a, b in sizes]
    problems = load(rows, False, privileged_key="hint", template="{problem}, {problem}")
    prompts = prompt_set(problems, "{problem} {privileged} {prompt} {privileged}")
    longest = max(len(example.teacher_ids) for example in prompts.training)
    assert prompts.is_lazy == is_lazy and 480 < longest <= prompts.longest[1] < longest + 40


@pytest.mark.parametrize("column", ["hint", "response"])
def test_the_digest_covers_every_row_of_both_columns(load, column, is_lazy):
    rows = [{"prompt": f"q{i}", "hint": "h", "response": "r"} for i in range(70)]
    edited = [*rows[:-1], rows[-1] | {column: "other"}]
    first, again, other = (
        prompt_set(load(data, privileged_key="hint")).digest() for data in (rows, rows, edited)
    )
    assert first == again != other


def test_the_digest_without_them_is_that_of_earlier_workdirs():
    example = examples.Example(Problem.from_text("q", "1"), (1, 2), (3,))
    assert examples.digest([example]) == hashlib.sha256(b"[[1, 2], [3]]").hexdigest()
    table = problem_table.ProblemTable.of([example.problem])
    assert table.columns_digest() == b""


@pytest.mark.parametrize("text", ["hi", "hi<|im_end|>", "hi<|im_end|>\n", "hi<|endoftext|>"])
def test_a_response_has_no_bos_and_ends_once_as_the_template_closes_it(text):
    stops, hi = [tiny.END_OF_TEXT, tiny.IM_END], tiny.make_tokenizer().encode("hi")
    assert chat(adds_bos=True).encode_responses([text], stops) == [[*hi, tiny.IM_END]]
    assert chat(None).encode_responses([text], stops) == [[*hi, tiny.END_OF_TEXT]]


def test_reasoning_that_the_template_opens_is_opened_once():
    text, form = "<think>\nhm</think> 4\n", chat(THINKING)
    (ids,) = form.encode_responses([text], [tiny.IM_END])
    assert form.decode(ids) == "hm</think> 4\n<|im_end|>"
    assert form.response_text(ids, False) == form.response_text(ids[:-1], True) == text
    assert form.decode(chat().encode_responses([text], [tiny.IM_END])[0]).startswith(text)


@pytest.mark.parametrize(
    "keys",
    [{}, {"prompt_key": "task.text", "answer_key": "Final"}, {"privileged_key": "extra.hint"}],
)
def test_written_rows_read_back_under_the_same_settings_and_under_none(load, keys):
    awkward = json.dumps(said("u a", "a b"))
    hint = "h" if "privileged_key" in keys else None
    plain = [
        Problem(tuple(messages), answer, None, hint, response)
        for messages, answer, response in [
            (said("u q"), "1", "r"),
            (said("s be brief", "u a", "a b", "u q"), None, "r"),
            (said(f"u {awkward}"), "2", awkward),
        ]
    ]
    wrapped = [problem.with_template("Q: {problem}") for problem in plain]
    rows = [ResponseRows(schema.Data(**keys))(problem, problem.response) for problem in wrapped]
    assert load(rows, template="Q: {problem}", **keys) == wrapped
    assert [(p.messages, p.answer, p.response) for p in load(rows)] == [
        (p.messages, p.answer, p.response) for p in plain
    ]
