"""Notices overrides that miss the task or the stage that they were meant for."""

import logging
from collections.abc import Mapping
from typing import Any

from opd_jax.config.stages import OUTPUT_OF, SHARED_TEACHER
from opd_jax.errors import UserError, suggestion

_log = logging.getLogger(__name__)

_UNSET = object()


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
