"""Columns, conversations, references and instructions."""

import json

import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import instructions, loading, overlap
from opd_jax.data.problem import Problem
from opd_jax.data.problem_table import ProblemTable, ProblemTuple
from tests import tiny


def said(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture
def load(tmp_path):
    def save_and_load(*rows, **settings):
        path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
        return loading.load(schema.Data(str(path), **settings))

    return save_and_load


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": said("u q"), "reward_model": {"ground_truth": "7"}},
        {"prompt": str(said("u q")), "Reward_Model": '{"Ground_Truth": 7}'},
        {"messages": said("u q", "a 7")},
        {"messages": json.dumps(said("u q", "a So:\nAnswer: 7"))},
        {"messages": said("u q", "a No idea."), "answer": 7},
        {"messages": [*said("u q"), {"role": "Model", "content": "7"}]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}]}], "answer": 7},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "7"}]},
        {"question": "q", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"},
        {"question": "q", "solution": ["Long."], "final_answer": ["7"]},
        {"problem": "q", "solution": r"\boxed{3}, so $\boxed{7}$.", "answer": ""},
        {"problem": "q", "solution": r"\boxed{8}", "answer": " 7 "},
    ],
)
def test_layouts_need_no_settings(load, row):
    assert load(row) == [Problem.from_text("q", "7")]


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        ({"solution": r"So \boxed{\frac{1}{\{2}}."}, r"\frac{1}{\{2}"),
        ({"solution": "#### Step 1\nAdd them."}, "#### Step 1\nAdd them."),
        ({"solution": r"Cut: \boxed{1"}, r"Cut: \boxed{1"),
        ({"answer": r"\boxed{1} or \boxed{2}"}, r"\boxed{1} or \boxed{2}"),
        ({"solution": r"From \boxed{0} we get $\boxed{1}$ and $y = \boxed{2}$."}, "1, 2"),
        ({"answer": ["$x$", 2]}, "$x$, 2"),
        ({"answer": []}, None),
        ({"answer": float("nan")}, None),
    ],
)
def test_a_reference_stays_whole_unless_it_marks_one_final_answer(load, reference, answer):
    assert load({"prompt": "q"} | reference)[0].answer == answer


def test_keys_name_other_columns(load):
    row = {"prompt": "no", "Task": {"text": "q"}, "answer": "no", "Gold": 7}
    assert load(row, prompt_key="task.text", answer_key="GOLD") == [Problem.from_text("q", "7")]
    with pytest.raises(UserError, match=r"line 1: .*task, answer.*data\.prompt_key is 'txet'"):
        load(row, prompt_key="txet")
    with pytest.raises(UserError, match=r"data\.answer_key is 'glod'"):
        load(row, answer_key="glod")


def test_every_assistant_turn_can_be_a_problem(load):
    turns = [("gpt", "Hi"), ("human", "q1"), ("gpt", "a1"), ("human", "q2"), ("gpt", "a2")]
    row = {"system": "S", "conversations": [{"from": who, "value": text} for who, text in turns]}
    first = Problem(tuple(said("s S", "a Hi", "u q1")), "a1")
    last = Problem(tuple(said("s S", "a Hi", "u q1", "a a1", "u q2")), "a2")
    assert load(row) == [last]
    assert load(row, every_turn=True) == [first, last]


def test_an_image_is_refused_rather_than_dropped(load):
    with pytest.raises(UserError, match="not text"):
        load({"messages": [{"role": "user", "content": [{"type": "image"}, {"text": "q"}]}]})


def test_instructions_are_stripped_only_when_asked(load, caplog):
    before, after, boxed = instructions.KNOWN[:3]
    rows = [
        {"prompt": f"{before}\n\nq\n\n{after}"},
        {"prompt": said(f"s {boxed}", "u q")},
        {"prompt": "q Be brief."},
        {"prompt": " as written "},
    ]
    stripped = load(
        *rows, template="{problem}!", strip_instruction=True, strip_texts=("Be brief.",)
    )
    assert stripped == [Problem.from_text(text) for text in ("q!", "q!", "q!", " as written !")]
    assert "strip_instruction" not in caplog.text
    assert load(*rows, template="{problem}!")[0].text == rows[0]["prompt"]
    assert "data.strip_instruction=True" in caplog.text


@pytest.mark.parametrize("text", ["a\xa0b", "cafe\u0301"])
def test_duplicates_and_look_alike_characters_are_kept_and_pointed_out(load, caplog, text):
    assert load(*[{"prompt": text}] * 5) == [Problem.from_text(text)] * 5
    assert "4 of the 5 prompts" in caplog.text and "no-break spaces" in caplog.text


def test_overlap_ignores_templates_instructions_spaces_and_case():
    texts = [f"What  is\nÄ + 1? {instructions.KNOWN[2]}", "what is a\u0308+1?", "What is Ä + 2?"]
    table = ProblemTable("Think. {problem}")
    for text in texts:
        table.add(ProblemTuple(said(f"u {text}")))
    evaluation = [Problem.from_text("What is Ä + 1?").with_template("{problem} Box it.")]
    wanted = overlap.identifying(overlap.keys(evaluation))
    for problems in (table, list(table)):
        assert overlap.among(overlap.keys(problems), wanted).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("data/gsm8k.jsonl", "gsm8k"),
        ("gs://b/my set v1.2.CSV.gz", "my_set_v1.2"),
        ("aime/*.json", "aime"),
        ("d/test-*-of-3.parquet", "test"),
        ("hf:HuggingFaceH4/MATH-500@main:default:test", "MATH-500"),
        ("tfds:math_dataset/algebra:1.0.0:test[:10]", "math_dataset_algebra"),
        ("builtin:sums", "sums"),
        ("../*", "data"),
    ],
)
def test_short_names(source, name):
    assert loading.short_name(source) == name


@pytest.mark.parametrize(
    ("name", "count", "second_answer"),
    [
        ("benchmarks/aime24.parquet", 30, "025"),
        ("benchmarks/aime25.json", 30, "588"),
        ("benchmarks/gsm8k.jsonl", 1319, "3"),
        ("benchmarks/math500.json", 500, "p - q"),
        ("benchmarks/minerva.json", 272, "4.5e33"),
        ("benchmarks/olympiadbench.json", 675, r"$\frac{1}{2 n+2}$"),
        ("dapo-math-17k.parquet", 17917, "113"),
    ],
)
def test_public_data_loads_as_it_is(name, count, second_answer):
    problems = loading.load(schema.Data(str(tiny.shared_file(f"data/{name}"))))
    assert (len(problems), problems[1].answer) == (count, second_answer)
    assert all(problem.answer for problem in problems)


@pytest.mark.parametrize(
    ("name", "count"), [("dapo-math-17k.parquet", 14042), ("benchmarks/aime24.parquet", 30)]
)
def test_the_math_recipe_leaves_no_instruction_in_public_data(name, count):
    path = str(tiny.shared_file(f"data/{name}"))
    data = schema.Data(path, strip_instruction=True, english_only=True, drop_duplicates=True)
    problems = loading.load(data)
    assert len(problems) == count
    assert not [p for p in problems if any(known in p.text for known in instructions.KNOWN)]


@pytest.mark.parametrize("tail", [["u "], ["u  \n"], ["s x"], ["s x", "u "], ["a Done."], ["a "]])
@pytest.mark.parametrize("every_turn", [False, True])
def test_turns_that_ask_nothing_do_not_leave_the_reply_in_the_prompt(load, tail, every_turn):
    row = {"messages": said("u q", r"a So \boxed{7}", *tail)}
    assert load(row, every_turn=every_turn) == [Problem.from_text("q", "7")]


@pytest.mark.parametrize("last", [*said("u more"), {"role": "tool", "content": ""}])
def test_a_reply_that_is_answered_stays_in_the_prompt(load, last):
    messages = [*said("u q", "a 7"), last]
    assert load({"messages": messages}) == [Problem(tuple(messages), None)]


@pytest.mark.parametrize(
    "text",
    [
        str(said("u q", "a 7"))[:-3],
        " " + str(said("u q", "a 7"))[:-1],
        "[{'content': 'A long que",
        "[{'role': 'user', 'content': 'it's'} {'role': 'assistant', 'content': '7'}]",
        "[{'role': 'user', 'content': 'q'} ... {'role': 'assistant', 'content': '7'}]",
        "[{'role': 'user', 'content': str(1)}]",
    ],
)
def test_messages_that_cannot_be_parsed_are_not_taken_for_a_question(load, text):
    with pytest.raises(UserError, match=r"line 1: .*list of messages, but is cut short"):
        load({"prompt": text})


@pytest.mark.parametrize(
    "text",
    ['[{"value": 2}, {"value": 1}] Sort it.', f"{json.dumps(said('u q'))} Is this JSON?", "[1, 2]"],
)
def test_a_question_may_start_with_a_list(load, text):
    assert load({"prompt": text, "answer": "['a']"}) == [Problem.from_text(text, "['a']")]
