"""What a class does, as text that leaves out file names, line numbers and comments.

It is read from bytecode: a class from a notebook has no source, and one from a config file shares
its source with settings that may change.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_STANDARD = ("builtins", "typing", "abc")


def outline(environment: type) -> str:
    """Covers its bases, and the functions, classes and constants of their modules that it uses."""
    bases = [base for base in environment.__mro__ if base.__module__ not in _STANDARD]
    walk = _Walk({base.__module__ for base in bases})
    return "\n".join(part for base in bases for part in walk.parts(base))


class _Walk:
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self._seen: dict[int, object] = {}

    def parts(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, bool | int | float | bytes):
            yield repr(value)
        elif isinstance(value, str):
            # An absolute path changes when a folder moves.
            yield "path" if value.startswith("/") else repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(" ".join(self.parts(item)) for item in value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.parts(item)
        elif isinstance(value, CodeType):
            yield value.co_code.hex()
            yield from self.parts((value.co_names, value.co_consts))
        elif id(value) not in self._seen:  # The rest can refer to themselves.
            self._seen[id(value)] = value
            yield from self.parts(self._contents(value))

    def _contents(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, dict):
            return tuple(value.items())
        if isinstance(value, property):
            return (value.fget, value.fset)
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return (getattr(value, "__wrapped__", wrapped),)
        if isinstance(value, type) and value.__module__ in self._modules:
            members = sorted(vars(value).items())
            return tuple((k, v) for k, v in members if callable(v) or not k.startswith("__"))
        if isinstance(value, FunctionType) and value.__module__ in self._modules:
            scope = value.__globals__
            used = [scope[name] for name in _names(value.__code__) if name in scope]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # A variable that was never assigned.
                    used.append(cell.cell_contents)
            return (value.__code__, value.__defaults__, value.__kwdefaults__, *used)
        return ()


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
