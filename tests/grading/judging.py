"""The built-in grader, in this process."""

from opd_jax.grading import Attempt, comparison, extraction
from opd_jax.grading.equivalence import equivalent


def equal(answer: str, reference: str, prompt: str = "") -> bool:
    return comparison.is_right(answer, reference, prompt, equivalent)


def is_right(prompt: str, response: str, reference: str, truncated: bool = False) -> bool:
    attempt = Attempt(prompt, response, reference, truncated)
    answer = extraction.final_answer(attempt)
    return answer is not None and equal(answer, attempt.answer, prompt)
