"""What a grader gets of a row, from the file to the `Attempt`."""

import dataclasses
import functools
import hashlib
import marshal

import pytest

from opd_jax.config import schema
from opd_jax.data import attempts, grader_identity, loading
from opd_jax.errors import UserError
from opd_jax.text.chat import ChatFormat
from opd_jax.workdir import migrations
from tests import tiny
from tests.grading.judging import equal, is_right


@pytest.fixture(scope="module")
def chat():
    return ChatFormat("student", tiny.make_tokenizer(), schema.Model())


def load(path):
    return list(loading.load(schema.Data(source=str(path))))


@pytest.mark.parametrize(
    ("reference", "answer"),
    [("assert f(1)\n#### end of tests", "end of tests"), (r" So \boxed{7}. ", "7"), ("7", "7")],
)
def test_a_grader_gets_the_reference_and_the_row_untouched(chat, tmp_path, reference, answer):
    row = {"prompt": "q", "answer": reference, "Tests": [{"in": 1}]}
    (problem,) = load(tiny.write_jsonl(tmp_path / "a.jsonl", [row]))
    attempt = attempts.attempt(chat, problem, [0], False)
    assert (attempt.reference, attempt.answer, attempt.row) == (reference, answer, row)


def test_the_digest_covers_what_the_grader_reads(tmp_path):
    def by_reference(attempt):
        return attempt.reference in attempt.response

    def by_tests(attempt):
        return attempt.row["tests"] in attempt.response

    def changes(edit):
        first = {"prompt": "q", "answer": "So\n#### 7", "tests": "a"}
        pair = [load(tiny.write_jsonl(tmp_path / "a.jsonl", [r])) for r in (first, first | edit)]
        return [
            len({grader_identity.references_digest(problems, grader) for problems in pair}) == 2
            for grader in (None, by_reference, by_tests)
        ]

    assert changes({"answer": "So\n#### 8"}) == [True, True, True]
    assert changes({"answer": "Thus\n#### 7"}) == [False, True, True]
    assert changes({"tests": "b"}) == [False, False, True]
    assert grader_identity.reads_rows(functools.partial(by_tests))
    assert not grader_identity.reads_rows(functools.partial(by_reference))


def test_a_partial_is_labelled_by_its_function_and_arguments():
    def longer(attempt, than):
        return len(attempt.response) > than

    def shorter(attempt, than):
        return len(attempt.response) < than

    def label(function, than):
        return grader_identity.label(functools.partial(function, than=than))

    shorter.__name__ = "longer"
    cases = [(longer, 1), (longer, 2), (shorter, 1), (longer, longer), (longer, shorter)]
    assert len({label(*case) for case in cases}) == len(cases)
    # A set's order and an object's address differ from one process to the next.
    one, other = [{0, 8}, object()], [{8, 0}, object()]
    assert repr(one[0]) != repr(other[0]) and label(longer, one) == label(longer, other)


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["2,5", "-0,125", "1.234,5", "12,5 %"], ["2.5", "-0.125", "1234.5", "12.5 %"]),
        (["1,250", "1.250", "2,5"], ["1.250", "1250", "2.5"]),
        (["1,250", "1.250", "2.5"], ["1,250", "1.250", "2.5"]),
        (["2, 5", "(2,5)", "1,2,3"], ["2, 5", "(2,5)", "1,2,3"]),
    ],
)
def test_decimal_commas_in_a_table_with_semicolons(tmp_path, cells, answers):
    path = tmp_path / "a.csv"
    path.write_text("prompt;answer\n" + "".join(f"q;{cell}\n" for cell in cells))
    assert [(p.reference, p.answer) for p in load(path)] == list(zip(cells, answers, strict=True))


@pytest.mark.parametrize(("delimiter", "right"), [(";", ["2.5", "2,5"]), (",", ["2,5", "5,2"])])
def test_a_comma_is_a_decimal_sign_or_parts_a_list(tmp_path, delimiter, right):
    path = tmp_path / "a.csv"
    path.write_text(f'prompt{delimiter}answer\nq{delimiter}"2,5"\n')
    (problem,) = load(path)
    assert [answer for answer in ("2.5", "2,5", "5,2") if equal(answer, problem.answer)] == right


def test_a_number_that_can_be_read_in_two_ways_is_refused(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt;answer\nq;1,250\n")
    with pytest.raises(UserError, match=r"line 2.*1,250 can be read in two ways"):
        load(path)


def test_the_options_of_a_row_reach_the_grader(chat, tmp_path):
    row = {"question": "Which is a metal?", "choices": ["neon", "zinc"], "answer": 1}
    (problem,) = load(tiny.write_jsonl(tmp_path / "a.jsonl", [row]))
    attempt = attempts.attempt(chat, problem, [0], False)
    responses = ("B", "It is zinc.", "neon", "1")
    verdicts = [is_right(attempt.prompt, response, attempt.answer) for response in responses]
    assert verdicts == [True, True, False, False]


def test_a_callable_object_is_labelled_by_its_class_and_fields():
    @dataclasses.dataclass
    class Longer:
        than: int

        def __call__(self, attempt):
            return len(attempt.response) > self.than

    class ByRow:
        def __call__(self, attempt):
            return attempt.row["tests"] in attempt.response

    class Never:
        def __call__(self, attempt):
            return False

    Never.__name__ = "ByRow"
    graders = [Longer(1), Longer(2), ByRow(), Never()]
    assert len({*map(grader_identity.label, graders)}) == len(graders)
    assert [*map(grader_identity.reads_rows, graders)] == [False, False, True, False]
    used = ByRow()
    used.calls = 3
    assert grader_identity.label(used) == grader_identity.label(ByRow())
    # The release found no code in an object, and a run that it stored still resumes.
    released = f"ByRow {hashlib.sha256(marshal.dumps(None, 2)).hexdigest()[:8]}"
    assert migrations.rewards({"the edit to eval.grader": released}, used) == {}


def test_what_a_dataclass_gathers_as_it_runs_is_no_edit():
    @dataclasses.dataclass
    class Counting:
        hint: str
        calls: int = dataclasses.field(default=0, init=False)
        last: object = dataclasses.field(init=False)

        def __call__(self, group):
            self.calls, self.last = self.calls + 1, group

    hook = Counting("a")
    before = grader_identity.label(hook)
    hook("a group")
    assert before == grader_identity.label(hook) != grader_identity.label(Counting("b"))
