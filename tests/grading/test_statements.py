"""Answers in plain words. The labels in these tables are model-labelled."""

import pytest

from opd_jax.grading import Attempt
from opd_jax.grading.extraction import final_answer
from tests.grading.judging import is_right

SUM = "What is 17 + 25?"
PLUMS = "Ida has 9 plums. She eats 2 and picks 2 more. How many does she have?"
METAL = "Which is a metal?\nA. neon\nB. zinc\nC. argon\nD. vitamin C"
PRIME = "Which is prime? (A) 9 (B) 11 (C) 15"
CITY = "What is the capital of France?"

# The prompt, the reference, responses that are right, and responses that are not.
CASES = [
    (
        SUM,
        "42",
        [
            *("42", "42.", " 42\n", "**42**", "$42$", "17 + 25 = 42", "17+25=42.", "= 42"),
            *("The answer is 42.", "Answer: 42", "#### 42", "A: 42", "It's 42!", "forty-two"),
            "The sum of 17 and 25 is 42.",
            "42 is the sum of 17 and 25.",
            "17 plus 25 equals 42",
            "There are 42 apples left.",
            "I think the answer is 42.",
            "The answer is 42, not 41.",
            "It is not 41 but 42.",
            "The answer is:\n\n$$42$$",
            "The sum is\n\\[\n17 + 25 = 42\n\\]",
            "The answer is 42 because 7 + 5 = 12 and 10 + 20 = 30.",
            "The sum is 42 (30 + 12).",
            "42\n\nAdd 7 and 5 to get 12, and carry the 1.",
            "The sum of 17 and 25 is 42. To find it, add 7 and 5 to get 12, and carry the 1.",
            "1. 7 + 5 = 12\n2. 10 + 20 = 30\n3. 30 + 12 = 42",
            "17 + 25 = 42. Check: 42 - 25 = 17.",
            "The answer is 41. Wait, 17 + 25 = 42.",
            "What is 17 + 25? It is 42.",
            "17 + 25 = 42. Would you like 3 more sums?",
            "17 + 25 = 42. Let me know if you need more help!",
            "<think>Maybe 41.</think>It is 42.",
            "<answer>42</answer>",
            "She has 12 red and 30 blue, for a total of 42.",
            "答案是42。",
            '{"answer": 42}',
            "42 = 17 + 25",
            "The sum is 42. That's 3 more than 39.",
            "The sum is 42, which is 2 times 21.",
            "The result is 42.\n\nHere's the breakdown:\n10 + 20 = 30\n7 + 5 = 12",
            "17 + 25 = 42.\n\nFirst add the ones: 7 + 5 = 12. Then the tens: 1 + 2 + 1 = 4.",
            "42\n\nQuestion: What is 3 + 4?\nAnswer: 7",
            f"Question: {SUM}\nAnswer: 42",
        ],
        [
            *("", "41", "420", "-42", "4.2", "42.5", "1,042", "42/5", "17 + 25", SUM),
            *("41 or 42", "42 or 43", "40, 41, 42", "40 41 42", "40\n41\n42", "- 41\n- 42"),
            *("42?", "Is it 42?", "Maybe 42.", "It could be 42.", "41. 42.", "41-42"),
            "The answer is 17 + 25.",
            "The answer is 41 or 42.",
            "The answer is 42 or 43.",
            "The answer is 42, or maybe 43.",
            "The answer is 42 or more.",
            "The answer is 42 and a half.",
            "The answer is 42 million.",
            "The answer is not 42.",
            "It isn't 42.",
            "17 + 25 ≠ 42",
            "17 + 25 does not equal 42.",
            "42 is wrong.",
            "42 is not the answer.",
            "I don't think the answer is 42.",
            "It is more than 42.",
            "It is between 40 and 42.",
            "The answer is 41, not 42.",
            "It is 42. Or 43.",
            "It is 41, or it is 42.",
            "It is 40. It is 41. It is 42.",
            "The answer is 41. The answer is 42.",
            "The answer is anything but 42.",
            "It is minus 42.",
            "It is 42. No, that is wrong.",
            "It is 42, but I am not sure.",
            "The answer is 42. Actually, it is 43.",
            "17 + 25 = 42, so the answer is 43.",
            "<think>It is 42.",
            "The sum is 45. That is 42 more than 3.",
            "17 + 25 = 41\n\nQuestion: What is 40 + 2?\nAnswer: 42",
        ],
    ),
    (
        PLUMS,
        "9",
        ["9", "9 - 2 + 2 = 9", "She has 9 plums now.", "So she has 9.", "She has nine plums."],
        [PLUMS, "Ida has 9 plums.", "She starts with 9 plums.", "Of the 9 plums, 7 remain."],
    ),
    ("Ann has 39, Bo 42. How many more?", "3", ["Bo has 42. That is 3 more than 39."], []),
    (PLUMS, "5", ["She keeps 5 of the 7 plums.", "She keeps 5 out of 7."], ["She keeps 7 of 5."]),
    ("In which year?", "1945", ["It ended on September 2, 1945."], ["On May 8, 1944."]),
    ("Reverse xkcd.", "dckx", ["dckx", "It is dckx."], ["xkcd"]),
    ("Does it work?", "maybe", ["Maybe.", "The answer is maybe."], ["Yes"]),
    ("Count them in SQL.", "SELECT COUNT(*) FROM t", ["SELECT COUNT(*) FROM t"], ["SELECT 1"]),
    ("Who wrote it?", "Jane Austen", ["It was written by Jane Austen in 1813."], ["Jane Eyre"]),
    ("Sort 3, 1, 2.", "1, 2, 3", ["1,2,3", "Sorted, they are 1, 2 and 3."], ["3, 2, 1"]),
    ("They are in increasing order. Find each m.", "1, 7", ["7, 1"], []),
    ("In alphabetical order?", "fig, pear", ["Fig and pear"], ["pear, fig"]),
    ("Which?\n\na ) 38 , b ) 27", "b", ["B", "27", "The answer is (b)."], ["A", "38"]),
    (
        CITY,
        "Paris",
        [
            *("Paris, France", "Sure! The capital of France is Paris.", "It is the city of Paris."),
            "The capital of France is Paris. Hope this helps!",
            "The capital of France is Paris and it lies on the Seine.",
        ],
        ["Lyon, France", "France", "Paris, Lyon", "Sure!"],
    ),
    ("Which is larger, Lyon or Paris?", "Paris", [], ["Paris, Lyon"]),
    ("What is 42 + 0?", "42", ["42 + 0 = 42", "The sum of 42 and 0 is 42."], ["42 + 0"]),
    ("How many do not swim?", "4", ["The number who do not swim is 4.", "4 do not."], ["Not 4."]),
    ("The cost?", "1250.5", ["It costs $1,250.50.", "$1,000 + $250.50 = $1,250.50"], ["$250.50"]),
    ("How far?", "5 km", ["It is 5 kilometres away.", "5"], ["It is 5 miles away.", "5 m"]),
    ("How many dozens?", "7", ["She eats 7 dozen eggs."], ["She eats 84 eggs."]),
    ("What share?", r"\frac{1}{2}", ["It is 1/2.", r"So $p = \frac12$.", "50%"], ["It is 1."]),
    ("Expand (x+1)^2.", "x^2+2x+1", ["It is $x^2 + 2x + 1$.", "(x+1)^2 = x^2 + 2x + 1"], ["x^2"]),
    ("Solve it.", "2, 7", ["The roots are 7 and 2.", "x = 2 or x = 7"], ["2", "2, 7 and 9"]),
    ("Where?", "(1, 2)", ["They meet at (1, 2).", "The answer is $(1,2)$."], ["At (2, 1)."]),
    (
        METAL,
        "B",
        [
            *("B", "b", "B.", "(B)", "B)", "**B**", "B. zinc", "zinc", "Zinc.", "Option B"),
            "The answer is (B) zinc.",
            "Answer: B",
            "The answer is B. A is a gas.",
            "B is correct.",
            "Zinc is a metal.",
            "A metal among these is zinc.",
            "B. zinc\n\nNeon and argon are gases.",
            "Neon is a gas. Argon is a gas. So the metal is zinc.",
            "Neon is not a metal. Zinc is a metal.",
            "The correct option is B, because A and C are gases.",
            "It is zinc, not neon.",
        ],
        [
            *("A", "neon", "B. neon", "A or B", "B or C", "A, B", "B and C", "zinc or neon", METAL),
            *("Not B.", "Zinc is not a metal.", "Maybe B", "A. neon\nB. zinc", "B\nC"),
            "The answer is A. Zinc is a gas.",
        ],
    ),
    (METAL, "D", ["vitamin C", "It is D. vitamin C"], ["C"]),
    (METAL, "A", ["A", "The answer is A because it glows."], ["A metal is shiny."]),
    ("Which?\nA. It may be so\nB. Not 1, or 2", "B", ["Not 1, or 2.", "B. Not 1, or 2"], ["A"]),
    (METAL, "zinc", ["B", "It is zinc."], ["A"]),
    (PRIME, "B", ["11", "The prime is 11.", "(B) 11"], ["9", "111", "11.5"]),
    (
        CITY,
        "Paris",
        ["Paris", "paris.", "The capital of France is Paris.", "Paris is the capital of France."],
        ["Lyon", "Paris or Lyon", "Lyon, Paris", "It is not Paris.", "It is Lyon, south of Paris."],
    ),
    ("Is Lyon or Paris larger?", "Paris", ["Paris is larger than Lyon."], ["Lyon is, not Paris."]),
    (
        "Is 7 prime?",
        "yes",
        ["Yes", "Yes, it is.", "Yes, it has no other divisors.", "That is true."],
        ["No.", "Yes or no", "Yes and no.", "That is not true.", "No, it is not."],
    ),
    ("Is 8 prime?", "False", ["No, it is not.", "The statement is false."], ["I have no idea."]),
    ("When?", "2020-01-02", ["It was on January 2, 2020.", "2 Jan. 2020"], ["On 2020-02-01."]),
    ("It is 3:00. When?", "4:30 pm", ["She arrives at 4:30 p.m.", "16:30"], ["At 4:30 am."]),
    ("In base 8?", "52_8", ["It is $52_8$.", "It is 52 in base 8."], ["It is $52_9$."]),
]


@pytest.mark.parametrize(("prompt", "reference", "right", "wrong"), CASES)
def test_a_prompt_that_asks_for_no_form(prompt, reference, right, wrong):
    assert [response for response in right if not is_right(prompt, response, reference)] == []
    assert [response for response in wrong if is_right(prompt, response, reference)] == []


@pytest.mark.parametrize(
    "form", [r"Use \boxed{}.", "Box your answer.", 'End with "Answer: N".', "End with ####."]
)
def test_a_form_that_is_asked_for_is_needed(form):
    assert not is_right(f"{SUM} {form}", "17 + 25 = 42. The answer is 42.", "42")


@pytest.mark.parametrize(
    "prompt",
    [
        f"Question: {SUM}\nAnswer:",
        f"Question: What is 1 + 1?\nAnswer: 2\n\nQuestion: {SUM}\nAnswer:",
        f"#### Task\n{SUM}",
        "Find the exact answer: 17 + 25",
        r"17 + 25 = \boxed{\phantom{0}}",
    ],
)
def test_a_label_or_a_box_that_is_part_of_the_question_asks_for_no_form(prompt):
    assert is_right(prompt, " 42", "42")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("The answer is 42", None),
        ("The answer is 42.", None),
        ("17 + 25 = 42. Then we", None),
        ("The answer is 42. To see why, we", "42"),
        ("The answer is 42.\n", "42"),
    ],
)
def test_a_truncated_response_must_have_announced_its_answer(response, expected):
    assert final_answer(Attempt(SUM, response, "42", truncated=True)) == expected


@pytest.mark.parametrize("loop", ["So. That is " + "1" * 200_000, "Q: 17\n" * 1300], ids=len)
def test_a_remark_or_a_question_that_loops(loop):
    assert is_right("What is 17 + 1?", f"{loop}\nThe answer is 18.", "18")


@pytest.mark.parametrize("reference", ["42", "B", "Paris", "1, 2"])
def test_a_response_that_loops(reference):
    # Long enough that a quadratic search would not end.
    for unit in ("1 ", "1 and ", "$", "\\(", "{", "\\text{", "is ", "B. ", "\n", " ", "answer to "):
        response = unit * 20_000 + f".\n\nThe answer is {reference}."
        assert is_right(METAL, response, reference), unit
