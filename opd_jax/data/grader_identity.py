"""Stored scores name their grader and what it read, so that an edit to either is noticed."""

import dataclasses
import functools
import hashlib
import inspect
import json
import marshal
import re
from collections.abc import Iterable, Iterator
from typing import Any

from opd_jax.data.problem import Problem

# The number goes up with any change of verdicts, so that stored scores are not taken for new ones.
BUILT_IN = "built-in 2"


def reads_rows(grader: Any) -> bool:
    if isinstance(grader, functools.partial):
        parts = grader.func, *grader.args, *grader.keywords.values()
        return any(map(reads_rows, filter(callable, parts)))
    return grader is not None and bool(re.search(rb"\brow\b", _code(grader)))


def references(problems: Iterable[Problem], grader: Any) -> Iterator[Any]:
    """Yields what the grader reads of each problem, besides its prompt."""
    with_rows = reads_rows(grader)
    for problem in problems:
        if with_rows:
            yield [problem.answer, repr(problem.row)]
        elif grader is not None and problem.reference not in (None, problem.answer):
            yield [problem.answer, problem.reference]
        else:
            yield problem.answer


def references_digest(problems: Iterable[Problem], grader: Any) -> str:
    hashed = hashlib.sha256()
    for reference in references(problems, grader):
        hashed.update(json.dumps(reference).encode())
    return hashed.hexdigest()


def label(grader: Any) -> str:
    """Returns a grader's or a hook's name, and digests of its own code and bound arguments."""
    if grader is None:
        return BUILT_IN
    if isinstance(grader, functools.partial):
        return f"{label(grader.func)} {_digest_of_values((grader.args, grader.keywords))}"
    if hasattr(grader, "__name__"):
        return f"{grader.__name__} {_short_digest(_code(grader))}"
    # Other attributes than a dataclass's fields may be caches or counts, which change as it runs.
    fields = _steady(grader) if dataclasses.is_dataclass(grader) else ()
    return f"{type(grader).__name__} {_short_digest(_code(grader))} {_digest_of_values(fields)}"


def _digest_of_values(values: Any) -> str:
    return _short_digest(re.sub(r" at 0x\w+", "", repr(_steady(values))).encode())


def _steady(value: Any) -> Any:
    """Returns what prints alike in every process, which a set does not, and shows any code."""
    if isinstance(value, set | frozenset):
        return sorted(repr(_steady(item)) for item in value)
    if isinstance(value, dict):
        return {key: _steady(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_steady, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field that is no argument may not be set yet, or may change as a hook runs.
        given = (own for own in dataclasses.fields(value) if own.init and own.repr)
        return [_steady(getattr(value, own.name)) for own in given]
    is_function = inspect.isfunction(value) or isinstance(value, functools.partial)
    return label(value) if is_function else value


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _code(grader: Any) -> bytes:
    """Returns a function's text, or that of a callable object's class."""
    is_object = not hasattr(grader, "__name__")
    try:
        return inspect.getsource(type(grader) if is_object else grader).encode()
    except (OSError, TypeError):
        compiled = getattr(type(grader).__call__ if is_object else grader, "__code__", None)
        return marshal.dumps(
            compiled and (compiled.co_code, compiled.co_consts, compiled.co_names), 2
        )
