"""Boxed answers of each kind. The labels in this table are model-labelled."""

import pytest

from opd_jax.grading import comparison
from tests.grading.judging import equal, is_right

BOX = r"Use \boxed{}."
PLANETS = "Which is red?\nA. Venus\nB. Earth\nC. Mars\nD. 1/2"

# A reference, answers that are right, and answers that are not.
CASES = [
    (
        "C",
        [r"\text{C. Mars}", "C)", r"\textbf{(C)}\ 12", "(c)", r"\text{Option C}", r"\mathrm{C}"],
        [r"C \text{ or D}", "C, D", "CD", "D", r"\text{(C) or (D)}", "C + 1", r"\text{not C}"],
    ),
    (r"\textbf{(B)}\ 12", ["B", "12", "(B) 12"], ["C", "13"]),
    ("II", [r"\text{II}", "ii"], ["III", "I", "I^2"]),
    ("Yes", [r"\text{Yes.}", "yes", "True"], ["No", r"\text{yes or no}", "sey"]),
    ("true", ["True", r"\text{TRUE}"], ["false", "1"]),
    ("silent", [r"\text{Silent}", '"silent"'], ["listen", r"\text{not silent}"]),
    ("the Pacific Ocean", [r"\text{Pacific ocean}"], ["the Atlantic Ocean"]),
    ("Ann, Bo", [r"\text{Bo and Ann}"], ["Ann", r"\text{Ann or Bo}"]),
    ("São Paulo", ["sa\u0303o paulo"], ["Paulo São"]),
    ("北京", [r"\text{北京}"], ["京北"]),
    ("NaCl", [r"\mathrm{NaCl}"], ["ClNa"]),
    ("mgh", ["ghm"], ["mg"]),
    (
        "2020-02-01",
        [r"\text{February 1, 2020}", "1st Feb 2020", "02/01/2020"],
        ["2020-01-02", "2017"],
    ),
    ("March 5", [r"\text{5th of March}"], ["March 6", "5"]),
    ("1:15", ["01:15", r"1:15 \text{ PM}", r"\frac{1}{15}"], ["2:30", "13:15"]),
    ("16:30", ["4:30 pm"], ["4:30 am", "8:15"]),
    ("noon", ["12:00 pm"], ["12 am"]),
    ("3:4", ["6:8", "3/4"], ["4:3"]),
    ("52_9", ["52_{9}", "52", "(52)_9", "52₉", "48_9 + 3_9"], ["52_8", "47", "53_9"]),
    ("1A_{16}", ["0x1a", r"\text{1A}_{16}"], ["A1_{16}"]),
    ("52", ["52_{10}"], ["52_8"]),
    (r"40\%", ["40 %", r"40 \text{ percent}", "0.4", "40"], ["4%"]),
    ("75", [r"75\textnormal{ miles}", "75 m", r"75\,\mathrm{km/h}"], [r"75 \text{ or more}"]),
    ("18", ["€18", "18 €", "£18.00", "Rs. 18", "eighteen"], ["€19"]),
    (r"\$18", ["18", r"18 \text{ dollars}"], ["€18", r"18 \text{ cents}"]),
    ("3-1", ["3 - 1", r"3 \text{ to } 1"], ["4-2", "2"]),
    ("dckx", [r"\text{dckx}"], ["xkcd"]),
    (
        "12",
        ["12th", r"12^{\text{th}}", r"\textbf{(B)}\ 12", r"12 \text{ or } \frac{24}{2}"],
        [
            r"12 \text{ or 13}",
            r"12 \text{ to 13}",
            r"\text{not } 12",
            "12, 12",
            r"12 \text{ squared}",
            r"12 \text{ is wrong}",
        ],
    ),
    (
        "2",
        [r"2 \text{ apples}"],
        [r"2 \text{ and a half}", r"2 \text{ thirds}", r"2 \text{ dozen}"],
    ),
    ("8 (pears)", ["8", "8 pears"], ["9"]),
    ("5000000", [r"5 \text{ million}", "5 million dollars"], ["5"]),
    (
        r"5 \text{ m}",
        ["5", "5 metres", r"5.0\,\mathrm{m}"],
        [r"5 \text{ km}", r"5 \text{ m}^2", "5 s"],
    ),
    ("9 m/s", [r"9 \text{ meters per second}", r"9 \mathrm{m} \cdot \mathrm{s}^{-1}"], ["9 km/h"]),
    (r"20^\circ C", ["20°C", "20 degrees Celsius", r"20^\circ"], ["20°F"]),
    (r"\frac{1}{3}", [r"0.\overline{3}", r"0.\dot{3}", r".\bar3"], [r"0.\overline{34}", "0.3"]),
    (r"\frac{7}{6}", [r"1.1\overline{6}"], [r"1.\overline{16}"]),
    ("2.5", ["2,5", "2{,}5", "\uff12\uff0e\uff15"], ["5,2", "25"]),
    ("2r", ["r + r"], ["R+r", "2R"]),
    ("m", ["2m - m"], ["M", "2m"]),
    ("[-2, 7]", [r"-2 \le x \le 7", r"x \in [-2, 7]"], ["-2 < x < 7"]),
    ("x > 3", [r"(3, \infty)"], [r"[3, \infty)"]),
    ("1, 1, 2", ["2, 1, 1"], ["1, 2", "1, 2, 2"]),
    (r"\frac12 \text{ or } 0.5", ["1/2"], ["2"]),
    (r"2 \text{ or } 3", ["3, 2"], ["2"]),
    (r"2 L_{\odot}", [r"L_\odot \cdot 2"], ["2L"]),
    ("1", [r"\sum_{n=1}^{\infty} \frac{1}{2^n}"], []),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), CASES)
def test_an_answer_is_compared_within_its_kind(reference, right, wrong):
    assert [answer for answer in right if not equal(answer, reference)] == []
    assert [answer for answer in wrong if equal(answer, reference)] == []


@pytest.mark.parametrize(
    ("prompt", "answer", "reference", "expected"),
    [
        (PLANETS, r"\text{Mars}", "C", True),
        (PLANETS, "0.5", "D", True),
        (PLANETS, "C", "Mars", True),
        (PLANETS, "A and C", "AC", True),
        (PLANETS, "A", "AC", False),
        (PLANETS, "Venus", "C", False),
        (PLANETS, "C. Venus", "C", False),
        ("Which?\nA. B\nB. A", "A", "A", True),
        ("Which?\nA. B\nB. A", "(B)", "A", False),
        ("Write it in base 8.", "52_8", "52", True),
        ("How many millions?", "5 million", "5", True),
    ],
)
def test_the_question_says_what_an_answer_means(prompt, answer, reference, expected):
    assert equal(answer, reference, prompt) == expected


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        (r"$\boxed{2}$ and $\boxed{7}$", "2, 7", True),
        (r"So $x = \boxed{7}$ is one root, and the other is $\boxed{2}$.", "2, 7", True),
        (r"\boxed{2, 7} Again: \boxed{7, 2}", "2, 7", True),
        (r"\boxed{2, 7}", r"The roots are $\boxed{2}$ and $\boxed{7}$.", True),
        (r"\boxed{7}", r"The roots are $\boxed{2}$ and $\boxed{7}$.", False),
        (r"\boxed{7}", r"It is $\boxed{7}$. $\boxed{7}$", True),
        (r"\boxed{7} and \boxed{7}", "7, 7", True),
        (r"\boxed{1}, \boxed{2}, \boxed{7}", "2, 7", False),
        (r"\boxed{2} or \boxed{7}", "7", False),
        (r"\boxed{\frac12} or \boxed{0.5}", "1/2", True),
        (r"\boxed{2} or rather \boxed{7}", "7", True),
        (r"\boxed{3}, \boxed{1,000}", "1,000", True),
    ],
)
def test_boxes_side_by_side(response, reference, expected):
    assert is_right(BOX, response, reference) == expected


@pytest.mark.parametrize(
    ("answer", "reference"),
    [("N\u0130NE", "9"), ("2 m\u0131llion", "2000000"), ("m\u0131dnight", "12 am")],
)
def test_a_turkish_i_makes_no_english_word(answer, reference):
    assert not comparison.is_right(answer, reference, "", lambda *_: False)
    assert is_right("How many?", f"{answer}.\nThe answer is 7.", "7")
