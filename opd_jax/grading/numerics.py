"""What the numerical values in two SymPy forms say about comparing them."""

from collections.abc import Iterator
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

_SMALLEST = sympy.Float("1e-400")
# Well above what rounding may forgive.
_CLEAR_GAP = 1e-2


def clearly_differ(first: Any, second: Any) -> bool:
    """Whether two expressions are far apart at one point. `simplify` takes seconds to say so."""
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


def leading_zeros(value: Any) -> Iterator[int]:
    """For each constant in `value`, the zeros between its decimal point and its first digit."""
    if isinstance(value, sympy.Expr) and value.is_number:
        try:
            size = abs(value.evalf())
        except (ArithmeticError, TypeError, ValueError):
            return
        if size.is_Float and 0 < size < 1:
            yield int(-sympy.log(max(size, _SMALLEST)) / sympy.log(10.0))
        return
    for part in value.flat() if isinstance(value, sympy.MatrixBase) else getattr(value, "args", ()):
        yield from leading_zeros(part)


def with_exact_decimals(value: Any) -> Any:
    decimals = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    with sympy.evaluate(False):
        return value.xreplace(decimals)
