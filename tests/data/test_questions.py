"""Questions whose parts are in several columns, laid out as public data sets have them."""

import csv
import json

import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading, overlap, problem_table
from opd_jax.data.problem import Problem
from opd_jax.data.response_rows import ResponseRows
from opd_jax.evaluation import suite
from opd_jax.teacher_data import write_folder
from tests import tiny
from tests.data.test_columns import said

Q, METALS = "Which is a metal?", ["neon", "zinc", "air"]
LETTERED = f"{Q}\n\nA. neon\nB. zinc\nC. air"
BY_LETTER = dict(zip("ABC", METALS, strict=True))
PLUMS, LEFT = "Ida has 9 plums.", "How many are left if she eats 2?"


@pytest.fixture(params=["list", "table"])
def load(request, tmp_path, monkeypatch):
    monkeypatch.setattr(problem_table, "SMALL", 0 if request.param == "table" else 99)

    def load(*rows, responses=False, **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return list(loading.load(schema.Data(str(path), **settings), responses=responses))

    return load


def spread(*names):
    return dict(zip(names, METALS, strict=True))


CHOICES = {
    "mmlu": {"question": Q, "subject": "chemistry", "choices": METALS, "answer": 1},
    "mmlu-pro": {"question": Q, "options": METALS, "answer": "B", "answer_index": 1},
    "arc": {"question": Q, "choices": {"text": METALS, "label": [*"123"]}, "answerKey": "2"},
    "openbookqa": {
        "question_stem": Q,
        "choices": {"text": METALS, "label": [*"ABC"]},
        "answerKey": "B",
    },
    "commonsenseqa, raw": {
        "question": {"stem": Q, "choices": [{"label": k, "text": v} for k, v in BY_LETTER.items()]},
        "answerKey": "B",
    },
    "aqua": {"question": Q, "options": ["A)neon", "B)zinc", "C)air"], "correct": "B"},
    "agieval": {"query": Q, "choices": ["(A)neon", "(B)zinc", "(C)air"], "gold": [1]},
    "medqa": {"question": Q, "options": BY_LETTER, "answer": "zinc", "answer_idx": "B"},
    "medmcqa": {"question": Q, **spread("opa", "opb", "opc"), "cop": 1},
    "c-eval": {"id": 0, "question": Q, **BY_LETTER, "answer": "B", "explanation": ""},
    "hellaswag": {"ctx": Q, "ctx_a": Q, "endings": METALS, "label": "1"},
    "winogrande": {"sentence": Q, **spread("option1", "option2", "option3"), "answer": "2"},
    "social iqa": {"question": Q, **spread("answerA", "answerB", "answerC"), "label": "2"},
    "reclor": {"question": Q, "answers": METALS, "label": 1},
    "quail": {"question": Q, "answers": METALS, "correct_answer_id": 1},
    "belebele": {
        "question": Q,
        **spread("mc_answer1", "mc_answer2", "mc_answer3"),
        "correct_answer_num": "2",
    },
    "quiz": {"question": Q, **spread("answer_a", "answer_b", "answer_c"), "answer": "B"},
    "text": {"question": Q, "choices": METALS, "answer": "Zinc"},
    "letter and text": {"question": Q, "choices": str(METALS), "answer": "(B) zinc"},
    "listed already": {"prompt": LETTERED, "options": METALS, "answer": 1},
    "worked": {"prompt": said(f"u {Q}"), "options": METALS, "solution": r"So \boxed{b}."},
}


@pytest.mark.parametrize("row", CHOICES.values(), ids=CHOICES)
def test_options_are_lettered_and_the_reference_is_a_letter(load, row):
    (problem,) = load(row)
    assert problem == Problem.from_text(LETTERED, "B")
    assert (problem.reference, problem.row) == ("B", row)


@pytest.mark.parametrize("name", ["mmlu", "c-eval", "arc"])
def test_options_in_a_table(tmp_path, name):
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([CHOICES[name], CHOICES[name].values()])
    assert loading.load(schema.Data(str(path))) == [Problem.from_text(LETTERED, "B")]


@pytest.mark.parametrize("column", ["target_scores", "mc1_targets"])
def test_options_with_scores(load, column):
    (problem,) = load({"input": "1 + 1?", column: {"1": 0, "2": 1, "3": 0}})
    assert len(problem.text.splitlines()) == 5
    assert f"{problem.answer}. 2" in problem.text


@pytest.mark.parametrize(
    ("table", "text", "answer"),
    [
        ({"goal": "A quiz", "data": [{"question": LEFT, "answer": 7}] * 2}, LEFT, "7"),
        ({"instruction": PLUMS, "data": [{"question": LEFT}] * 2}, f"{PLUMS}\n\n{LEFT}", None),
        (
            {"article": "a1", "questions": [Q, Q], "options": [METALS] * 2, "answers": ["B"] * 2},
            f"a1\n\n{LETTERED}",
            "B",
        ),
    ],
)
def test_an_object_that_holds_the_rows_shares_its_parts(load, table, text, answer):
    assert load(table) == [Problem.from_text(text, answer)] * 2


def test_a_wrapped_line_is_no_lost_command(load):
    text = "Show that there\nexists a line\nparallel to $AB$."
    assert load({"prompt": text}) == [Problem.from_text(text)]


@pytest.mark.parametrize(("column", "template"), [("B", ""), ("hint", "{problem} {hint}")])
def test_a_lost_command_in_any_part_of_the_question(load, column, template):
    with pytest.raises(UserError, match=f'"{column}" has .frac with one backslash'):
        load({"question": Q, "A": "x", "B": "y", column: "\frac12"}, template=template)


def test_what_a_teacher_wrote_is_read_back_though_it_looks_like_a_lost_command(tmp_path):
    texts = ["m\bk", "a\nabla", "\\\frac12", "2\times\theta", "$a \neq b$", "\\frac12\rho."]
    path = tmp_path / "responses.jsonl"
    with path.open("wb") as file:
        write_folder.add_rows(file, ({"prompt": Q, "response": text} for text in texts))
    assert [row["response"] for row in tiny.read_jsonl(path)] == texts
    problems = loading.load(schema.Data(source=str(path)), responses=True)
    assert [problem.response for problem in problems] == texts


def test_a_right_option_that_is_kept_apart_is_not_always_first(load):
    names = "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2"
    rows = [{"Question": Q} | spread(*names) | {names[0]: f"right {n}"} for n in range(20)]
    problems = load(*rows)
    assert {problem.answer for problem in problems} == {*"ABC"}
    assert all(f"{problem.answer}. right" in problem.text for problem in problems)


@pytest.mark.parametrize(
    ("options", "answers", "letters"),
    [
        (METALS, [1, 0, -1], ["B", "A", None]),
        (METALS, ["1", 3], ["A", "C"]),
        (METALS, [[0, 2]], ["A, C"]),
        (["2", "1", "0"], [0, 1, 2], ["A", "B", "C"]),
        (["7", "2", "9"], ["2", "9"], ["B", "C"]),
        (["2", "1", "none"], ["2", "none"], ["A", "C"]),
    ],
)
def test_the_whole_source_decides_what_a_number_means(load, options, answers, letters):
    rows = [{"question": Q, "choices": options, "answer": answer} for answer in answers]
    assert [problem.answer for problem in load(*rows)] == letters


def test_numbers_that_leave_doubt_get_a_message(load, caplog):
    def rows(options, *answers):
        return ({"question": Q, "choices": options, "answer": answer} for answer in answers)

    load(*rows(METALS, 0, 1))
    assert "from 1" not in caplog.text
    load(*rows(METALS, 1, 2))
    assert "a position from 0 or a position from 1" in caplog.text
    for bad, message in [
        (rows(METALS, 0, 3), "line 2: the answer 3 can only be a position from 1"),
        (rows(METALS, 7), "none of the 3 options"),
        (rows(["2", "3", "4"], "2"), "or an option's text.*as letters"),
    ]:
        with pytest.raises(UserError, match=message):
            load(*bad)


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        ({"Body": PLUMS, "Question": LEFT, "Answer": 7}, f"{PLUMS}\n\n{LEFT}", "7"),
        ({"passage": PLUMS, "question": "any?", "answer": True}, f"{PLUMS}\n\nany?", "True"),
        (
            {"context": PLUMS, "question": "Who?", "answers": {"text": ["Ida", "Ida has"]}},
            f"{PLUMS}\n\nWho?",
            "Ida",
        ),
        ({"instruction": LEFT, "context": PLUMS, "response": "7"}, f"{PLUMS}\n\n{LEFT}", "7"),
        ({"instruction": "Add.", "input": "2, 5", "output": "7"}, "Add.\n\n2, 5", "7"),
        ({"instruction": LEFT, "input": "", "context": None}, LEFT, None),
        ({"prompt": f"{PLUMS}\n{LEFT}", "context": PLUMS}, f"{PLUMS}\n{LEFT}", None),
        ({"prompt": "What is 3 + 4?", "a": 3, "b": 4, "answer": 7}, "What is 3 + 4?", "7"),
        ({"prompt": "Add them.", "a": 3, "b": 4, "answer": 7}, "Add them.", "7"),
        ({"prompt": "q", "answer_a": "x", "answer_b": "y", "choice": 1}, "q", None),
        ({"prompt": "q", "answer_1": "7", "answer_2": "seven", "answer": "7"}, "q", "7"),
        ({"prompt": "Add them.", "a": 1.5, "b": 0, "answer": 1.5}, "Add them.", "1.5"),
        ({"instruction": "Add it to 12", "input": "2"}, "Add it to 12\n\n2", None),
        ({"narrative": PLUMS, "question": LEFT}, f"{PLUMS}\n\n{LEFT}", None),
        ({"question": "Who?", "answer": {"aliases": ["Bo"], "value": "Bob"}}, "Who?", "Bob"),
        ({"instruction": "Be exact.", "query": LEFT}, f"Be exact.\n\n{LEFT}", None),
        ({"Problem": Q, "options": "a ) x , b ) y", "correct": "b"}, f"{Q}\n\na ) x , b ) y", "b"),
    ],
)
def test_context_and_input_join_the_question(load, caplog, row, text, answer):
    assert load(row) == [Problem.from_text(text, answer)]
    assert not caplog.text


def test_alpacas_system_prompt_and_history(load):
    row = {"instruction": "In French?", "input": "Good night", "output": "Bonne nuit"}
    row |= {"system": "Be brief.", "history": [["Hello", "Bonjour"]]}
    first, last = load(row, responses=True, every_turn=True)
    turns = said("s Be brief.", "u Hello", "a Bonjour", "u In French?\n\nGood night")
    assert (list(first.messages), first.response) == (turns[:2], "Bonjour")
    assert (list(last.messages), last.response) == (turns, "Bonne nuit")


@pytest.mark.parametrize("column", ["system", "System_Prompt"])
@pytest.mark.parametrize("prompt", ["q", said("u q"), said("s S", "u q")])
def test_a_system_prompt_beside_any_prompt(load, column, prompt):
    assert load({"prompt": prompt, column: "S"}) == [Problem(tuple(said("s S", "u q")))]


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "text", "text": "2"}, {"type": "text", "text": "3"}],
        [{"type": "text", "value": "2\n"}, {"type": "input_text", "text": "3"}],
        ["2", "3"],
    ],
)
def test_content_parts_are_kept_apart(load, parts):
    assert load({"messages": [{"role": "user", "content": parts}]})[0].text == "2\n3"


def test_a_reply_of_weight_0_is_context_and_is_not_trained_on(load):
    turns = said("u 1", "a bad", "u 2", "a good")
    turns[1]["weight"], turns[3]["weight"] = 0, 1
    rows = {"messages": turns}, {"messages": turns[:2]}
    found = load(*rows, responses=True, every_turn=True)
    assert [(len(problem.messages), problem.response) for problem in found] == [(3, "good")]
    assert [problem.answer for problem in load(*rows)] == ["good", None]


def test_sharegpts_function_call_is_a_tool_call(load):
    call = {"name": "rain", "arguments": {"city": "Oslo"}}
    turns = [{"from": "human", "value": "q"}, {"from": "function_call", "value": json.dumps(call)}]
    (problem,) = load({"conversations": turns}, responses=True)
    assert problem.response_extras == {"tool_calls": [{"type": "function", "function": call}]}


@pytest.mark.parametrize("text", [r"So \boxed{8}.", "It is 7.", "The answer is 7"])
def test_a_whole_reply_beside_an_answer_is_never_shown(load, text):
    for column in ("prompt", "messages"):
        assert load({column: said("u q", f"a {text}"), "answer": 7}) == [
            Problem.from_text("q", "7")
        ]


def test_a_row_cannot_bring_a_chat_template(load):
    with pytest.raises(UserError, match="sets chat_template"):
        load({"prompt": "q", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_an_instruction_with_doubled_braces_is_stripped(load):
    text = Q + r" Please reason step by step, and put your final answer within \boxed{{}}."
    found = load({"prompt": text}, {"prompt": text, "choices": METALS}, strip_instruction=True)
    assert [problem.text for problem in found] == [Q, LETTERED]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("{question}\n{choices}", CHOICES["mmlu"], LETTERED.replace("\n\n", "\n")),
        ("On {Subject}: {problem}", CHOICES["mmlu"], f"On chemistry: {LETTERED}"),
        ("{question} {A}/{B}/{C}", CHOICES["c-eval"], f"{Q} neon/zinc/air"),
        ("{problem} ({context})", {"question": LEFT, "context": PLUMS}, f"{LEFT} ({PLUMS})"),
        ("{instruction}: {input}", {"instruction": "Add", "input": "{problem}"}, "Add: {problem}"),
        ("{instruction}?", {"instruction": "Add", "input": "2, 5"}, "Add\n\n2, 5?"),
        ("{problem}\n{steps}", {"prompt": "q", "steps": "['x', 'y']"}, "q\nA. x\nB. y"),
        ("{premise} So {hypothesis}?", {"premise": "p", "hypothesis": "h"}, "p So h?"),
        ("{history} {problem}", {"prompt": "q", "history": "A cough."}, "A cough. q"),
        ("{problem} {question}", {"problem": PLUMS, "question": LEFT}, f"{PLUMS} {LEFT}"),
        ("{problem} {a.b} {my hint}", {"prompt": "q", "a": {"b": 2}, "my hint": "h"}, "q 2 h"),
        (
            r"{problem} \boxed{} \frac{a}{b} x^{a} {a+1} {{a}}",
            {"prompt": "q", "a": 1},
            r"q \boxed{} \frac{a}{b} x^{a} {a+1} {{a}}",
        ),
    ],
)
def test_a_template_names_any_column_and_a_written_row_reads_back(load, template, row, expected):
    (problem,) = load(row, template=template)
    written = ResponseRows(schema.Data(template=template))(problem, "r")
    (again,) = load(written, template=template, responses=True)
    assert problem.asked == again.asked == expected
    assert (again.answer, again.response) == (problem.answer, "r")


def test_a_template_must_fit_the_columns(load):
    with pytest.raises(UserError, match=r"has {subjcet}, and no row.*Did you mean {subject}"):
        load(CHOICES["mmlu"], template="{subjcet} {problem}")
    with pytest.raises(UserError, match='no place for "question"'):
        load(CHOICES["mmlu"], template="On {subject}:")


def test_rows_that_differ_in_a_templates_column_are_other_problems(load):
    rows = [{"prompt": "Who?", "plot": plot} for plot in "abb"]
    assert len(load(*rows, template="{plot} {problem}", drop_duplicates=True)) == 2
    placed, joined = (load(CHOICES["mmlu"], template=t) for t in ("{choices} {problem}", ""))
    assert overlap.among(overlap.keys(placed), overlap.identifying(overlap.keys(joined))).all()


@pytest.mark.parametrize(
    "column",
    [{"table": [["a", 1]]}, {"context": {"title": ["t"]}}, {"premise": "p1"}, {"image": "x.png"}],
)
def test_a_part_of_the_question_that_has_no_place_is_refused(load, column):
    (name,) = column
    with pytest.raises(UserError, match=f'"{name}".*{{{name}}} {{problem}}.*data.ignore_columns'):
        load({"question": Q} | column)
    assert load({"question": Q} | column, ignore_columns=(name,)) == [Problem.from_text(Q)]


def test_unknown_text_is_pointed_out_and_metadata_is_not(load, caplog):
    usual = {"id": 1, "level": "Level 5", "subject": PLUMS, "source": PLUMS, "rationale": PLUMS}
    load({"question": LEFT, "num_choices": 4, "problem_type": PLUMS} | usual)
    assert not caplog.text
    load({"question": LEFT, "setup": PLUMS})
    assert '"setup" may be part of the question' in caplog.text


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"prompt": "Write about plums.", "story": PLUMS}, "{story} {problem}"),
        ({"prompt": "Be brief.", "question": "Why?"}, "{question} {problem}"),
        ({"question": LEFT, "problem": PLUMS}, "{problem} {question}"),
    ],
)
def test_a_column_that_may_be_no_part_is_named_with_a_template_that_works(
    load, caplog, row, advice
):
    asked, other = row.values()
    assert load(row)[0].asked == asked
    assert f"data.template='{advice}'" in caplog.text
    assert load(row, template=advice)[0].asked == f"{other} {asked}"


def test_a_system_prompt_that_the_template_places_is_not_said_twice(load):
    found = load({"prompt": "q", "system": "S"}, template="{system} {problem}")
    assert found == [Problem.from_text("S q")]


@pytest.mark.parametrize(("value", "is_reasoning"), [("off", False), ("I add them.", True)])
def test_a_switch_is_no_reasoning(load, value, is_reasoning):
    (problem,) = load({"input": said("u q"), "output": "r", "reasoning": value}, responses=True)
    assert problem.response_extras == ({"reasoning_content": value} if is_reasoning else None)


def test_the_student_never_reads_a_privileged_context(load, tmp_path):
    row = {"question": LEFT, "context": PLUMS, "answer": 7}
    (problem,) = load(row, privileged_key="context, answer")
    assert problem.asked == LEFT
    assert problem.for_teacher("{context} {problem} {answer}").asked == f"{PLUMS} {LEFT} 7"
    path = tiny.write_jsonl(tmp_path / "quiz.jsonl", [row])
    settings = schema.Settings(
        data=schema.Data(privileged_key="context"), eval=schema.Eval(sources=str(path))
    )
    assert suite.load(settings)[0].problems[0].asked == LEFT


def test_an_empty_object_beside_options_is_an_answer_that_names_none(load):
    row = {"question": Q, "choices": METALS, "answer": {}}
    assert load(row) == [Problem.from_text(LETTERED, "{}")]
