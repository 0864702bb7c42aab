"""Decides whether two formulas are equal, by math-verify. It may never end: run it in a worker.

LaTeX is read by math-verify's grammar and never by Python's `eval`. `math_verify.parse` is left
out: it searches text for fragments, and hands plain expressions to SymPy's `parse_expr`, which
evaluates them as Python.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import math_verify
import sympy
import sympy.physics.units  # `simplify` would import it later, and that needs `eval`.
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from latex2sympy2_extended.sets import FiniteSet
from math_verify.grader import should_treat_as_complex, sort_key
from sympy.core.function import AppliedUndef
from sympy.parsing import sympy_parser

_DECIMALS = 6
_SIGNIFICANT_DIGITS = 5
_WORKING_DIGITS = 15

_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_PERCENT_SIGN = re.compile(r"\\%$")

# It warns that its own time limit is off. The pool's limit replaces it.
logging.getLogger("math_verify.grader").setLevel(logging.ERROR)

# Its own removal of units also takes variables: `6m` would equal 6, and `x + 2c` equal `x + 2`.
_REPAIRS = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
# By default `R` and `r` are one variable.
_CONVERSION = ConversionConfig(lowercase_symbols=False)

_REPEATING = re.compile(
    r"(?<![\d.])(\d*)\.(\d*) ?(?:\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))"
    r"|(\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)?))"
)
_NAMED_SUBSCRIPT = re.compile(
    r"_(?:\{ ?\\(odot|oplus|max|min|star) ?\}|\\(odot|oplus|max|min|star)\b)"
)
_POINT_BEFORE_SLASH = re.compile(r"(?<=\d)\.(?=/)")
_NUMBER_LIST = re.compile(r"[(\[].*|\\left[(\[].*|\\\{.*|-?\d+(?:,-?\d+)+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+|0,\d+")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?)[eE]([+-]?)0*(\d+)(?![\w.])")
_ROOT_SIGN = re.compile(r"√ ?(?:(\d+(?:\.\d+)?|[A-Za-zπ])|\(([^()]*)\)|(?=[{\\]))")
_COMMAND_ARGUMENT = re.compile(r"(\\(?:[dt]?frac|sqrt)) ?(\\[A-Za-z]+)")
_COMMAND_DENOMINATOR = re.compile(r"(\\[dt]?frac) ?(\w|\{[^{}]*\}) ?(\\[A-Za-z]++)(?!\{)")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) (\d+)/(\d+)(?![\d.])")
_ADJACENT_NUMBERS = re.compile(r"(?<![\w.^])\d+ +\d")
_INTEGER_FACTOR = re.compile(
    r"((?<![\w.^])\d+|\(\d+(?:\\right)?\)) ?(?=(?:\\left)?\(\d+(?:\\right)?\)|\\binom)"
)
_NUMERAL = re.compile(r"[+-]?(?:\d+/\d+|\d+|(?P<decimal>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?))")

_SMALLEST = sympy.Float("1e-400")
# Well above what rounding may forgive.
_CLEAR_GAP = 1e-2


def equivalent(answer: str, reference: str) -> bool:
    """Tells whether two bare formulas mean the same."""
    with without_eval():
        if _verify(answer, reference):
            return True
        # A question about a percentage is answered with or without the sign.
        unsigned = _PERCENT_SIGN.sub("", answer), _PERCENT_SIGN.sub("", reference)
        return (unsigned[0] == answer) != (unsigned[1] == reference) and _verify(*unsigned)


def _verify(answer: str, reference: str) -> bool:
    real = not should_treat_as_complex(f"{answer} {reference}")
    given, expected = parse(answer, real=real), parse(reference, real=real)
    if given is None or expected is None:
        return _IDLE_SPACE.sub("", answer) == _IDLE_SPACE.sub("", reference)
    given, expected = _with_repeats(given, expected)
    if _clearly_differ(given, expected):
        return False
    # math-verify rounds to a fixed number of decimals, at which 1e-9 equals 3e-12.
    zeros = max([0, *_leading_zeros(given), *_leading_zeros(expected)])
    pairs = [(expected, given)]
    if all(isinstance(side, sympy.Expr | sympy.Eq) for side in (expected, given)):
        # In binary floating point, 4.5 * 10^33 and 45 * 10^32 differ.
        exact = _with_exact_decimals(expected), _with_exact_decimals(given)
        pairs += [exact] if exact != pairs[0] else []
        # math-verify compares a lone letter by its name, so that `2m - m` would not be `m`.
        if expected.is_Symbol != given.is_Symbol and not (
            expected.is_Equality or given.is_Equality
        ):
            pairs.append((expected + 1, given + 1))
    return any(
        math_verify.verify(
            *pair,
            float_rounding=max(_DECIMALS, zeros + _SIGNIFICANT_DIGITS),
            numeric_precision=_WORKING_DIGITS + zeros,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
        for pair in pairs
    )


def _with_repeats(*sides: Any) -> list[Any]:
    """Turns two lists into sorted tuples if either repeats a value, which a set would forget."""
    items = [side._unsorted_args if isinstance(side, FiniteSet) else [side] for side in sides]
    # A root has a multiplicity. A solution such as (3, 7) is the same one if it is listed again.
    values = [[item for item in own if isinstance(item, sympy.Expr)] for own in items]
    if all(len(set(own)) == len(own) for own in values if len(own) > 1):
        return list(sides)
    return [sympy.Tuple(*sorted(own, key=sort_key)) for own in items]


@functools.lru_cache(maxsize=4096)
def parse(answer: str, *, real: bool) -> Any:
    """Returns the SymPy form of a bare answer, or None if it is not mathematics."""
    latex = normalize_latex(_disambiguated(_as_latex(answer)), _REPAIRS)
    # The grammar takes integers side by side for a mixed number: `2 3` and `2(3)` would be 5.
    if _ADJACENT_NUMBERS.search(latex):
        return None
    latex = _INTEGER_FACTOR.sub(r"\1 \\cdot ", latex)
    # Where a chain of equalities cannot be read, its end may still be.
    endings = [latex.rpartition("=")[2]] if latex.count("=") > 1 and "," not in latex else []
    for text in (latex, *endings):
        try:
            return latex2sympy(
                text, is_real=real, normalization_config=None, conversion_config=_CONVERSION
            )
        except (MemoryError, RecursionError):
            raise
        except Exception:  # The grammar raises nothing more specific.
            continue
    return None


@contextlib.contextmanager
def without_eval() -> Iterator[None]:
    """Closes the two ways in which SymPy would run an answer's text as Python.

    It evaluates any string that reaches `sympify`, which here can only read numerals. To add up an
    infinite series, it compiles the term with the names in it. Here it takes its slower method.
    """
    with (
        mock.patch.object(sympy_parser, "parse_expr", _read_numeral),
        mock.patch("sympy.core.evalf.lambdify", _refuse),
    ):
        yield


def _refuse(*_: Any, **__: Any) -> None:
    raise NotImplementedError


def _read_numeral(text: str, *_: Any, **__: Any) -> Any:
    numeral = _NUMERAL.fullmatch(text)
    if not numeral:
        raise sympy.SympifyError(text)
    return sympy.Float(text) if numeral["decimal"] else sympy.Rational(text)


def _as_latex(answer: str) -> str:
    answer = _ROOT_SIGN.sub(_root, answer).replace("°", r"^{\circ}").replace("π", r"\pi ")
    answer = _REPEATING.sub(_fraction, answer).replace("²", "^2").replace("³", "^3")
    answer = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", answer)
    # The repairs take one character for an argument without braces, and so split `\frac\pi2`.
    answer = _COMMAND_ARGUMENT.sub(r"\1{\2}", answer)
    return _COMMAND_DENOMINATOR.sub(r"\1\2{\3}", answer)


def _fraction(decimal: re.Match[str]) -> str:
    whole, fixed, *repeating = decimal.groups("")
    period = re.sub(r"\D", "", "".join(repeating))
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _root(sign: re.Match[str]) -> str:
    radicand = sign[1] or sign[2]
    return rf"\sqrt{{{radicand}}}" if radicand else r"\sqrt"


def _disambiguated(answer: str) -> str:
    answer = _POINT_BEFORE_SLASH.sub("", answer)
    # Symbols of physics that the grammar cannot read.
    answer = _NAMED_SUBSCRIPT.sub(r"_{\\text{\1\2}}", answer)
    answer = answer.replace(r"\hbar", r"\bar{h}").replace("E_", r"\text{E}_")
    # The grammar reads `3e8` as a product with Euler's number.
    answer = _SCIENTIFIC.sub(r"(\1 \\times 10^{\2\3})", answer)
    # It also reads the `2,251` of `(2,251,252)` as one number.
    if ", " not in answer and _NUMBER_LIST.fullmatch(answer) and not _THOUSANDS.fullmatch(answer):
        return answer.replace(",", ", ")
    return answer


def _clearly_differ(first: Any, second: Any) -> bool:
    """Tells whether two expressions are far apart at one point, for which `simplify` is slow."""
    for side in (first, second):
        # math-verify has rules of its own for lone letters and percentages.
        if not isinstance(side, sympy.Expr) or side.is_Symbol or side.is_Matrix:
            return False
        if side.has(sympy.UnevaluatedExpr, sympy.Derivative, sympy.Integral, sympy.Sum):
            return False
    symbols = sympy.ordered(first.free_symbols | second.free_symbols)
    point = {symbol: sympy.Rational(37 + 11 * i, 29) for i, symbol in enumerate(symbols)}
    try:
        a, b = (
            side.replace(lambda part: isinstance(part, AppliedUndef), lambda f: sum(f.args))
            .xreplace(point)
            .evalf(strict=True)
            for side in (first, second)
        )
        return bool(abs(a - b) > _CLEAR_GAP * (abs(a) + abs(b)))
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return False


def _leading_zeros(value: Any) -> Iterator[int]:
    """Yields, for each constant in `value`, the zeros between its point and its first digit."""
    if isinstance(value, sympy.Expr) and value.is_number:
        try:
            size = abs(value.evalf())
        except (ArithmeticError, TypeError, ValueError):
            return
        if size.is_Float and 0 < size < 1:
            yield int(-sympy.log(max(size, _SMALLEST)) / sympy.log(10.0))
        return
    for part in value.flat() if isinstance(value, sympy.MatrixBase) else getattr(value, "args", ()):
        yield from _leading_zeros(part)


def _with_exact_decimals(value: Any) -> Any:
    decimals = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    with sympy.evaluate(False):
        return value.xreplace(decimals)
