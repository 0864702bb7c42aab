"""Applies `KEY=VALUE` overrides, notices those that miss their aim, and writes them as flags."""

import ast
import dataclasses
import json
import logging
import re
import shlex
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict

from opd_jax.config import schema, validation
from opd_jax.config.stages import OUTPUT_OF, SHARED_TEACHER
from opd_jax.errors import UserError, first_line, suggestion

_log = logging.getLogger(__name__)

_UNSET = object()


@dataclasses.dataclass(frozen=True)
class _AllStageKeys(schema.StageKeys, schema.Settings):
    """These are all the keys that can follow `stages.NAME.`"""


def apply(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a dotted key. Wrong values are left for `validation.resolve` to explain."""
    assign(config, key, _parsed(value, type_of(key)) if isinstance(value, str) else value)


def assign(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a dotted key to a value as it is."""
    type_of(key)
    *sections, name = key.split(".")
    for section in sections:
        if isinstance(config, ConfigDict):
            if section not in config:  # Under stages, tasks or eval.per_source.
                config[section] = ConfigDict(type_safe=False)
            config = config[section]
    if not isinstance(config, ConfigDict):
        raise UserError(f"Cannot set {key}: make {'.'.join(sections)} a dictionary first.")
    try:
        with config.ignore_type():
            config[name] = value
    except (ValueError, KeyError) as error:  # A ConfigDict takes a dot in a key for nesting.
        raise UserError(f"Cannot set {key}: {first_line(error)}. Rename that key.") from error


def as_flags(overrides: Mapping[str, Any]) -> str:
    """Writes overrides so that they can be pasted into a shell."""

    def text(value: Any) -> str:
        is_plain = value is None or isinstance(value, bool | str)
        return str(value) if is_plain else json.dumps(value, ensure_ascii=False)

    return " ".join(
        f"--config.{shlex.quote(key)}={shlex.quote(text(value))}"
        for key, value in overrides.items()
    )


def placed(key: str, stage: str = "", task: str = "") -> str:
    """Returns the key that reaches this stage and task. Tasks share those that are not theirs."""
    is_own = task and key.partition(".")[0] in validation.field_types(schema.TaskKeys)
    return f"stages.{stage}." * bool(stage) + f"tasks.{task}." * bool(is_own) + key


def type_of(key: str) -> Any:
    kind: Any = schema.Settings
    prefix = ""
    if stage := re.match(r"stages\.[^.]+\.", key):
        kind, prefix = _AllStageKeys, stage[0]
    tasks = f"{prefix}tasks."
    for name in key.removeprefix(prefix).split("."):
        if prefix + name != key and (prefix == tasks or prefix.endswith("eval.per_source.")):
            kind, prefix = schema.TaskKeys if prefix == tasks else schema.Eval, f"{prefix}{name}."
            continue
        if typing.get_origin(kind) is dict and prefix + name == key:
            return Any
        if not dataclasses.is_dataclass(kind):
            raise UserError(f"{key} is not a setting. Set {prefix[:-1]} as a whole.")
        if name not in validation.field_types(kind):
            raise validation.unknown_key(prefix, name, kind)
        kind, prefix = validation.field_types(kind)[name], f"{prefix}{name}."
    if dataclasses.is_dataclass(kind):
        example = f"{key}.{dataclasses.fields(kind)[0].name}"
        raise UserError(f"{key} is a group of settings. Set one of them, such as {example}.")
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind


def _parsed(text: str, kind: Any) -> Any:
    form = typing.get_origin(kind)
    if kind is str or form is Literal:
        return text
    value = _literal(text)
    if form is tuple and not isinstance(value, list | tuple):
        if isinstance(value, typing.get_args(kind)[0]) and value != text:
            return (value,)
        # What opens like a list but is none is a slip of quoting, not a marker.
        if text.startswith(("(", "[")):
            return text
        return tuple(item.strip() for item in text.split(",")) if text not in ("", "None") else ()
    if kind in (bool, bool | None) and value in (0, 1):
        return bool(value)
    return value


def _literal(text: str) -> Any:
    """Returns the value of JSON or of a Python literal, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def check_name(key: str, value: Any, in_file: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A slip in the name of a task or a stage would make a new one."""
    group, name, *rest = [*key.split("."), ""]
    if group not in ("tasks", "stages") or not name or name in _named(now, group):
        return
    known, kind = _named(in_file, group), group.removesuffix("s")
    hint = suggestion(name, known) if known else f"The config has no {group}."
    if rest == [""] and value in (None, "None"):
        raise UserError(f"There is no {kind} {name} to remove. {hint}")
    if known:
        _log.warning(
            "%s adds the %s %s to the config's own: %s.", key, kind, name, ", ".join(sorted(known))
        )


def warn_if_shadowed(key: str, config: Mapping[str, Any]) -> None:
    stages = _named(config, "stages")
    if key.startswith("stages."):
        _, name, *rest = key.split(".")
        for owner in (config, stages.get(name)):
            prefix = "" if owner is config else f"stages.{name}."
            _warn_of_tasks(key, ".".join(rest), owner, prefix)
        return
    _warn_of_tasks(key, key, config, "")
    for name, own in stages.items():
        _warn_of_tasks(key, key, own, f"stages.{name}.")
        if _shadows(key, own, stages):
            _log.warning(
                "%s does not reach the stage %s, which sets stages.%s.%s.", key, name, name, key
            )


def _warn_of_tasks(typed: str, key: str, owner: Any, prefix: str) -> None:
    for task, own in _named(owner, "tasks").items():
        if "." in key and _at(own, ".".join(key.split(".")[:2])) is not _UNSET:
            _log.warning(
                "%s does not reach the task %s, which sets %stasks.%s.%s.",
                *(typed, task, prefix, task, key),
            )


def _shadows(key: str, own: Any, stages: Mapping[str, Any]) -> bool:
    """A model or a source does reach a stage that takes what another stage made of it."""
    value = _at(own, key)
    if key not in ("student.model", "teacher.model", "data.source"):
        return value is not _UNSET
    for _ in stages:  # References have not been checked, and may form a circle.
        if isinstance(value, str) and value.startswith(OUTPUT_OF):
            maker = stages.get(value.removeprefix(OUTPUT_OF))
            value = _at(maker, key.replace("teacher", "student"))
    return value not in (_UNSET, SHARED_TEACHER, "")


def _named(owner: Any, group: str) -> Mapping[str, Any]:
    members = _at(owner, group)
    return members if isinstance(members, Mapping) else {}


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name, _UNSET) if isinstance(values, Mapping) else _UNSET
    return values
