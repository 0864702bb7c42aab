"""Mathematical equality of two answers, by math-verify. It may never end: run it in a worker."""

import logging
import re
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.sets import FiniteSet
from math_verify.grader import should_treat_as_complex, sort_key

from opd_jax.grading import numerics, parsing

_DECIMALS = 6
_SIGNIFICANT_DIGITS = 5
_WORKING_DIGITS = 15

_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_PERCENT_SIGN = re.compile(r"\\%$")

# It warns that its own time limit is off. The pool's limit replaces it.
logging.getLogger("math_verify.grader").setLevel(logging.ERROR)


def equivalent(answer: str, reference: str) -> bool:
    """Whether two bare formulas mean the same."""
    with parsing.without_eval():
        if _verify(answer, reference):
            return True
        # A question about a percentage is answered with or without the sign.
        unsigned = _PERCENT_SIGN.sub("", answer), _PERCENT_SIGN.sub("", reference)
        return (unsigned[0] == answer) != (unsigned[1] == reference) and _verify(*unsigned)


def _verify(answer: str, reference: str) -> bool:
    real = not should_treat_as_complex(f"{answer} {reference}")
    given, expected = parsing.parse(answer, real=real), parsing.parse(reference, real=real)
    if given is None or expected is None:
        return _IDLE_SPACE.sub("", answer) == _IDLE_SPACE.sub("", reference)
    given, expected = _with_repeats(given, expected)
    if numerics.clearly_differ(given, expected):
        return False
    # math-verify rounds to a fixed number of decimals, at which 1e-9 equals 3e-12.
    zeros = max([0, *numerics.leading_zeros(given), *numerics.leading_zeros(expected)])
    pairs = [(expected, given)]
    if all(isinstance(side, sympy.Expr | sympy.Eq) for side in (expected, given)):
        # In binary floating point, 4.5 * 10^33 and 45 * 10^32 differ.
        exact = numerics.with_exact_decimals(expected), numerics.with_exact_decimals(given)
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
