"""Lets many short runs in one process share their programs, and not even trace them again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from opd_jax.config import schema

Programs = dict[Hashable, Any]

_open: list[Programs] = []


@contextlib.contextmanager
def keeping(programs: Programs) -> Iterator[None]:
    """Off by default: a program holds host memory for as long as `programs` lives."""
    _open.append(programs)
    try:
        yield
    finally:
        _open.pop()


def kept(jit: Callable[[Any], Any], function: Callable[..., Any], *context: Hashable) -> Any:
    """`jit(function)`. `context` is whatever else `jit` depends on."""
    if not _open or not isinstance(function, functools.partial) or function.args:
        return jit(function)
    static = {
        name: _compiled_in(value) if isinstance(value, schema.Settings) else value
        for name, value in function.keywords.items()
    }
    key = function.func, repr(static), *context
    if key not in _open[-1]:
        _open[-1][key] = jit(functools.partial(function.func, **static))
    return _open[-1][key]


def _compiled_in(settings: schema.Settings) -> schema.Settings:
    """Without what reaches a program as arrays. Of the models' names, it reads only this much."""
    student, teacher = settings.student.model, settings.teacher.model
    role = teacher and ("student" if teacher == student else "teacher")
    return dataclasses.replace(
        settings,
        seed=0,
        steps=1,
        origin="",
        student=dataclasses.replace(settings.student, model="student"),
        teacher=dataclasses.replace(settings.teacher, model=role),
        data=dataclasses.replace(settings.data, source=""),
        eval=dataclasses.replace(settings.eval, sources=""),
        optimizer=dataclasses.replace(settings.optimizer, learning_rate=0.0, warmup_steps=0),
    )
