"""The labels in these tables are model-labelled."""

import builtins

import math_verify
import pytest
import sympy
from sympy.parsing import sympy_parser

from opd_jax.grading import equivalence
from opd_jax.grading.equivalence import equivalent
from tests.grading.judging import equal

EQUAL = [
    ("70", "070"),
    ("1000", "1,000"),
    ("10080", r"10,\!080"),
    (r"1\,234\,567", "1{,}234{,}567"),
    ("18.00", "18"),
    (r"\$18.9", r"\$18.90"),
    ("\N{MINUS SIGN}3", "-3"),
    ("0.5", r"$\frac{1}{2}$"),
    (".25", "1/4"),
    (r"\dfrac12", "1/2"),
    ("0.333333", r"\frac{1}{3}"),
    (r"-\frac{1}{3}", "-1./3"),
    (r"1\frac{1}{2}", "1.5"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt2}{2}"),
    ("(x+1)^2", "x^2+2x+1"),
    ("x = 5", "5"),
    ("5", "x=5"),
    ("y = 2x + 3", "2x - y + 3 = 0"),
    ("9i + 6", "6+9i"),
    ("1, -2", "-2,1"),
    (r"3 \text{ or } 2", "$2$,$3$"),
    ("7500, 2500", "2500,7500"),
    ("(2, 251, 252)", "$(2,251,252)$"),
    (r"1+\sqrt{19}, 1-\sqrt{19}", r"1 \pm \sqrt{19}"),
    (r"\left[0.5, 8\right]", r"$[\frac{1}{2}, 8]$"),
    (r"k \ge 2", r"$k \geqslant 2$"),
    (r"\begin{bmatrix} 0.2 \\ 3 \end{bmatrix}", r"\begin{pmatrix} 1/5 \\ 3 \end{pmatrix}"),
    ("336", r"336^\circ"),
    ("864", r"864 \mbox{ inches}^2"),
    (r"9.6 \, \text{m/s}^2", "9.6"),
    (r"3 \times 10^{8} \mathrm{~m} \cdot \mathrm{s}^{-1}", "3e8"),
    ("18 eggs", "18"),
    ("5", "5cm"),
    ("The answer is 34.", "34"),
    ("62.5", "62.5%"),
    (r"62.5\%", "0.625"),
    ("C", r"\text{(C)}"),
    ("East", r"\text{east}"),
    ("Yes", "yes"),
    (r"4.5 \times 10^{33}", "4.5e33"),
    (r"45 \times 10^{32}", "4.5e33"),
    (r"2.88 \cdot 10^{-19}", "2.88e-19"),
    ("0.00000000124", "1.24E-09"),
    ("10^{-5}", "1e-5"),
    ("14903", "1.4903e4"),
    (r"\sin^2 x + \cos^2 x - 1", "0"),
    (r"\frac{1}{2} \hbar \omega", r"\omega \hbar / 2"),
    ("E_2 + E_1", "E_{1}+E_{2}"),
    ("2e - 1", "-1 + 2e"),
    ("90°", "90"),
    ("90°", r"90^\circ"),
    ("2√3", r"2\sqrt{3}"),
    ("√12", r"2\sqrt{3}"),
    ("√(x+1)", r"\sqrt{1+x}"),
    ("3π", r"3\pi"),
    (r"\text{18 dollars}", "18"),
    ("18 km", "18"),
    (r"\approx 3.14", "3.14"),
    (r"70\ 000", "70000"),
    ("1 000 000", "10^6"),
    (r"\log_2 128", "7"),
    (r"\dfrac{\pi}{2}", r"\frac\pi2"),
    (r"2/\pi", r"\frac2\pi"),
    (r"\sqrt\pi", r"\pi^{1/2}"),
    ("4:30 PM", r"\text{4:30 p.m.}"),
    ("4:30", r"4:30 \text{ p.m.}"),
    ("2 ab", "2ba"),
    ("2 1/2", "2.5"),
    ("2(3)", "6"),
    (r"3\binom{4}{2}", "18"),
    (r"\log_2(8)", "3"),
]
UNEQUAL = [
    (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
    (r"2:15 \text{ p.m.}", r"4:30 \text{ p.m.}"),
    ("4 am", "4 pm"),
    (r"2\quad 3", "5"),
    (r"2\quad 3", "6"),
    (r"2\quad 3", "23"),
    (r"2\quad 300", "2300"),
    ("2(3)", "5"),
    ("2 ab", "2"),
    ("2 xyz", "2"),
    (r"\text{5 million}", "5"),
    (r"\approx 3.14", r"\pi"),
    ("71", "070"),
    ("-3", "3"),
    ("0.33", r"\frac{1}{3}"),
    ("1e-9", "3e-12"),
    ("0.000000001", "0.000000000003"),
    ("0", "1e-9"),
    ("1e-9", "0"),
    (r"2 \times 10^{-30}", r"3 \times 10^{-30}"),
    ("x = 1e-9", "3e-12"),
    ("(1, 0.00000001)", "(1, 0.00000002)"),
    ("1.325e-27", "1.326e-27"),
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
    ("4.5e33", "4.5e34"),
    ("1000000001", "1e9"),
    ("6", "$6m$"),
    ("2 n", "2"),
    ("E_1", "E_2"),
    ("x + 2c", "x + 2"),
    (r"3\mathrm{i}", "3"),
    (r"5 \text{ million}", "5"),
    ("5 million", "5"),
    ("(2, 1)", "(1, 2)"),
    ("[1, 2)", "[1, 2]"),
    ("1, 2", "2"),
    ("1 or 2", "2"),
    ("1, 2", "1, 2, 3"),
    ("silent", r"\text{listen}"),
    (r"\frac{1}{", "1"),
    (r"\frac{1}{0}", "1"),
    ("$", "$"),
]


@pytest.mark.parametrize(("answer", "reference"), EQUAL)
def test_equal(answer, reference):
    assert equal(answer, reference)


@pytest.mark.parametrize(("answer", "reference"), UNEQUAL)
def test_unequal(answer, reference):
    assert not equal(answer, reference)


def test_deep_nesting_is_an_error_and_not_a_verdict():
    with pytest.raises(RecursionError):
        equivalent("-" * 300 + "1", "2")


def test_math_verify_alone_confuses_tiny_numbers():
    assert math_verify.verify(sympy.Float("1e-9"), sympy.Float("3e-12"))


def test_no_answer_reaches_eval(monkeypatch, tmp_path):
    evaluated = []
    monkeypatch.setattr(sympy_parser, "eval_expr", lambda code, *_: evaluated.append(code))
    code = f"open('{tmp_path}/ran', 'w')"
    for answer in (
        "12.5",
        "2**3 + 1",
        code,
        rf"\text{{{code}}} + 1",
        rf"\gcd(\text{{{code}}}, 2)",
        rf"\variable{{{code}}} = 2x",
        rf"\begin{{pmatrix}} \text{{{code}}} \end{{pmatrix}}",
    ):
        assert not equivalent(answer, "x = 3")
    assert not evaluated
    assert not list(tmp_path.iterdir())


def test_no_answer_is_compiled(monkeypatch):
    sources, original = [], builtins.compile

    def recording(source, *more, **options):
        sources.append(str(source))
        return original(source, *more, **options)

    monkeypatch.setattr(builtins, "compile", recording)
    assert not equivalent(r"\sum_{n=0}^{\infty} \frac{\text{smuggled}^n}{n!}", r"\sqrt{2}")
    assert not [source for source in sources if "smuggled" in source]


def test_sympy_refuses_code_only_while_grading():
    with equivalence.without_eval():
        assert sympy.sympify("2.5") == sympy.Float("2.5")
        with pytest.raises(sympy.SympifyError):
            sympy.sympify("len('abc')")
    assert sympy.sympify("1 + 2") == 3
