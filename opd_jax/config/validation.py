"""Turns a ConfigDict into checked, frozen `Settings`."""

import collections
import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Hashable, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict

from opd_jax.config import methods, schema
from opd_jax.config.templates import PROBLEM, places
from opd_jax.errors import UserError, suggestion

MAX_MASK_BYTES = 256  # The matcher's table grows with this times the vocabulary.
REMOVED_FROM_TRAIN = ("length_buckets", "share_prompts")
_SHARED_BY_SOURCES = {"every", "show", "sources", "grader", "grade_seconds", "per_source"}

_KINDS = {
    bool: (bool, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a finite number"),
    str: ((str, os.PathLike), "text"),
}


def field_types(section: Any) -> dict[str, Any]:
    return typing.get_type_hints(section, include_extras=True)


def unknown_key(prefix: str, name: str, section: Any) -> UserError:
    if section is schema.Train and name in REMOVED_FROM_TRAIN:
        return UserError(
            f"{prefix}{name} has been removed: updates always pack their rows and share their "
            "prompts. Delete it from your config or flags. It never changed a result."
        )
    known = [prefix + known_name for known_name in field_types(section)]
    return UserError(f"{prefix}{name} is not a setting. {suggestion(prefix + name, known)}")


def resolve(config: ConfigDict | Mapping[str, Any], needs_teacher: bool = True) -> schema.Settings:
    """Checks every key and value. Settings that `config` leaves out take their defaults.

    With `stages` it gives the shared settings, and `stages.resolve` checks each stage's.
    """
    settings: schema.Settings = checked("", config, schema.Settings)
    if settings.stages:
        if settings.fork_from:
            raise UserError(
                "fork_from is set for all stages, and only one can go on from a checkpoint. "
                "Set stages.NAME.fork_from instead."
            )
        return settings
    _check_optimizer(settings.optimizer)
    if not settings.student.model:
        raise UserError("student.model is empty. Set it to a hub name or a model's folder.")
    tasks = by_task(settings)
    for name, task in tasks.items():
        with about_task(name):
            if needs_teacher:
                methods.check(task)
            _check_combinations(task)
    methods.check_together(list(tasks.values()))
    if settings.mix_tasks:
        methods.check_mixture(tasks)
        methods.mixed_prompts(settings, tasks)
    return settings if settings.tasks else methods.completed(settings)


def by_task(settings: schema.Settings) -> dict[str, schema.Settings]:
    """Returns each task's whole settings, sorted by name.

    Without `tasks`, there is one named "".
    """
    tasks = {name: _with_own(settings, own) for name, own in sorted(settings.tasks.items())}
    return {name: methods.completed(task) for name, task in (tasks or {"": settings}).items()}


def _with_own(shared: schema.Settings, own: Mapping[str, Any]) -> schema.Settings:
    """A task inherits what it does not set, unless that belongs to something that it replaces."""
    own = collections.defaultdict(dict, own)
    environment, evaluation = shared.environment, shared.eval
    name = own["environment"].get("name", "" if own["data"].get("source") else environment.name)
    if environment.name and name != environment.name:
        environment = dataclasses.replace(environment, name=name, options={}, eval_options={})
    if own["eval"].get("sources", "" if name else evaluation.sources) != evaluation.sources:
        evaluation = dataclasses.replace(evaluation, sources="", per_source={})
    objective = shared.objective
    if (loss := own["objective"].get("name", objective.name)) != objective.name:
        keys = methods.keys_not_inherited(loss)
        defaults = {key: getattr(schema.Objective(), key) for key in keys}
        objective = dataclasses.replace(objective, **defaults)
    inherited = dataclasses.replace(
        shared, environment=environment, eval=evaluation, objective=objective, tasks={}
    )

    def changed(section: Any, changes: Mapping[str, Any]) -> Any:
        merged = {k: getattr(section, k) | v for k, v in changes.items() if isinstance(v, dict)}
        return dataclasses.replace(section, **{**changes, **merged})

    sections = {key: changed(getattr(inherited, key), own[key]) for key in own if key != "weight"}
    return dataclasses.replace(inherited, **sections)


@contextlib.contextmanager
def about(kind: str, name: str) -> Iterator[None]:
    """Says which task or stage a mistake is in."""
    try:
        yield
    except UserError as error:
        if not name:
            raise
        raise UserError(
            f"In the {kind} {name}: {error} (Its own keys start with {kind}s.{name}.)"
        ) from error


about_task = functools.partial(about, "task")


def source_settings(settings: schema.Eval, name: str) -> schema.Eval:
    """Returns `settings`, with what `eval.per_source` changes for one source."""
    key, changes = f"eval.per_source.{name}", settings.per_source.get(name, {})
    own = checked(key, changes, schema.Eval)
    for shared in changes.keys() & _SHARED_BY_SOURCES:
        raise UserError(f"{key}.{shared} cannot differ between sources. Set eval.{shared}.")
    return dataclasses.replace(settings, **{field: getattr(own, field) for field in changes})


def checked(key: str, value: Any, kind: Any) -> Any:
    """Returns `value` as the type or section `kind`, or raises an error that names `key`."""
    if kind is Any:
        return value
    if isinstance(value, ConfigDict):
        value = value.to_dict()
    if dataclasses.is_dataclass(kind):
        return _checked_section(key, value, kind)
    if key == "tasks" and isinstance(value, Mapping):
        return {name: _checked_task(name, own) for name, own in value.items() if own is not None}
    if key == "stages" and isinstance(value, Mapping):
        return {name: own for name, own in value.items() if own is not None}

    form, arguments = typing.get_origin(kind), typing.get_args(kind)
    if form in (typing.Union, UnionType):  # Always with None.
        return None if value is None else checked(key, value, arguments[0])
    if form is Annotated:
        value = checked(key, value, arguments[0])
        if not arguments[1].allows(value):
            raise _wrong(key, value, arguments[1].description)
        return value
    if form is Literal:
        if value not in arguments:
            raise _wrong(key, value, f"one of: {', '.join(arguments)}")
        return value
    if form is tuple:
        if not isinstance(value, list | tuple) or not all(
            isinstance(item, arguments[0]) and not isinstance(item, bool) and item != ""
            for item in value
        ):
            raise _wrong(key, value, "a list of non-empty strings, such as ('<think>',)")
        return tuple(value)
    if form is dict:
        try:
            return json.loads(json.dumps({**value}, allow_nan=False))
        except (TypeError, ValueError):
            raise _wrong(key, value, "a dictionary of JSON values") from None

    accepted, description = _KINDS[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):  # type: ignore[arg-type]
        raise _wrong(key, value, description)
    if kind is float and not math.isfinite(value):
        raise _wrong(key, value, description)
    return kind(value)


def _checked_section(key: str, values: Any, section: Any) -> Any:
    types = field_types(section)
    if not isinstance(values, Mapping):
        raise _wrong(
            key or "The config", values, f"a ConfigDict with keys from: {', '.join(types)}"
        )
    prefix = f"{key}." if key else ""
    for name in values:
        if name not in types:
            raise unknown_key(prefix, name, section)
    return section(**{name: checked(prefix + name, values[name], types[name]) for name in values})


def _checked_task(name: str, values: Any) -> dict[str, Any]:
    """Returns the keys that the task sets."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
        raise UserError(
            f"The task {name!r} names folders and metrics. Use lower-case letters, digits and _."
        )
    task = checked(f"tasks.{name}", values, schema.TaskKeys)
    own = {
        section: {key: getattr(getattr(task, section), key) for key in keys}
        for section, keys in values.items()
        if section != "weight"
    }
    return own | {"weight": task.weight}


def _wrong(key: str, value: Any, expected: str) -> UserError:
    return UserError(f"{key} is {value!r}, but it must be {expected}.")


def _check_optimizer(settings: schema.Optimizer) -> None:
    """Refuses a key that the chosen optimiser would ignore."""
    if not isinstance(settings.name, Hashable):
        raise UserError("optimizer.name cannot be hashed. Wrap it in a plain function.")
    if settings.name in ("adamw", "muon"):
        return
    unread, why = ["beta1", "beta2", "epsilon"], "Adafactor has no such setting"
    if settings.name != "adafactor":
        unread, why = [*unread, "weight_decay"], "your own optimiser is given only the rate"
    for key in unread:
        if (value := getattr(settings, key)) != (default := getattr(schema.Optimizer, key)):
            raise UserError(
                f"optimizer.{key} is {value:g}, but {why}. Leave it at its default, {default:g}"
                + ("." if settings.name == "adafactor" else ", and set it in the function.")
            )


def _check_combinations(settings: schema.Settings) -> None:
    rows, updates = settings.rollout.rows, settings.train.updates_per_rollout
    if rows % updates:
        raise UserError(
            f"A step's {rows} responses (rollout.prompts x rollout.group_size) do not split into "
            f"train.updates_per_rollout = {updates} equal updates. Choose a divisor of {rows}."
        )
    templates = {"data": settings.data.template, "eval": settings.eval.template}
    for name in settings.eval.per_source:
        templates[f"eval.per_source.{name}"] = source_settings(settings.eval, name).template
    for section, template in templates.items():
        if template and not places(template):
            raise UserError(
                f"{section}.template has no place for the problem's text. Add {{problem}} to it."
            )
    if settings.teacher.template and set(PROBLEM).isdisjoint(places(settings.teacher.template)):
        raise UserError("teacher.template has no place for the problem. Add {problem} to it.")
    if settings.mask.first_only and not settings.mask.tokens:
        raise UserError(
            "mask.first_only applies to mask.tokens, which is empty. List the tokens there; "
            "mask.strings always masks every occurrence."
        )
    mask_bytes = sum(len(string.encode()) for string in settings.mask.strings)
    if mask_bytes > MAX_MASK_BYTES:
        raise UserError(
            f"mask.strings holds {mask_bytes} bytes and the limit is {MAX_MASK_BYTES}. "
            "List short markers only."
        )
