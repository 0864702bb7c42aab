"""LaTeX to SymPy, by math-verify's grammar and never by Python's `eval`.

`math_verify.parse` is left out: it searches text for fragments, and hands plain expressions to
SymPy's `parse_expr`, which evaluates them as Python.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import sympy.physics.units  # `simplify` would import it later, and that needs `eval`.
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from sympy.parsing import sympy_parser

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


@functools.lru_cache(maxsize=4096)
def parse(answer: str, *, real: bool) -> Any:
    """The SymPy form of a bare answer, or None if it is not mathematics."""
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
    whole, fixed, period = (
        decimal[1],
        decimal[2],
        re.sub(r"\D", "", "".join(decimal.groups("")[2:])),
    )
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
