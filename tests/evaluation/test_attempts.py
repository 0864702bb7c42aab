import pytest

from opd_jax.config import schema
from opd_jax.data import attempts
from opd_jax.data.problem import Problem
from opd_jax.grading import GraderPool
from opd_jax.text.chat import ChatFormat
from tests import tiny

POEM = "the rain falls on the roof and runs down to the sea where it began"


@pytest.mark.parametrize(
    ("answers", "settings", "expected"),
    [
        (["0", None, POEM], {}, [True, False, True]),
        ([POEM, POEM, "1"], {}, [False] * 3),
        ([POEM, None], {"grade": True}, [True, False]),
        (["1"], {"grade": False}, [False]),
        ([POEM, None], {"grader": bool}, [True, False]),
        ([None, None], {"grader": bool}, [True, True]),
    ],
)
def test_which_problems_are_graded(answers, settings, expected):
    problems = [Problem.from_text("?", answer) for answer in answers]
    covered = attempts.coverage(problems, schema.Eval(**settings))
    assert [attempts.is_covered(problem, covered) for problem in problems] == expected


def test_a_system_message_can_ask_for_the_form_of_the_answer():
    tokenizer, request = tiny.make_tokenizer(), "End with Answer: and the number."
    plain = Problem.from_text("2 + 3?", "5")
    asking = Problem(({"role": "system", "content": request}, *plain.messages), "5")
    ids = tokenizer.encode("It is 5.<|im_end|>")
    tried = [
        attempts.attempt(ChatFormat("student", tokenizer, model), problem, ids, truncated=False)
        for model, problem in (
            (schema.Model(), asking),
            (schema.Model(system_prompt=request), plain),
            (schema.Model(system_prompt="Be kind."), asking),
        )
    ]
    with GraderPool() as graders:
        assert [grade.correct for grade in graders.submit(tried).result()] == [False, False, True]
