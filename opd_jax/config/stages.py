"""Turns a config with `stages` into a plain config for each stage."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opd_jax.config import methods, schema, validation
from opd_jax.config.schema import plain
from opd_jax.errors import UserError, suggestion

# `stage:NAME` stands for an earlier stage's export or data file.
OUTPUT_OF = "stage:"
# As a stage's student.model: the stage trains the shared teacher.
SHARED_TEACHER = "shared:teacher"

# The keys that take an output, and the command that makes it.
_MADE_BY = {
    "student.model": "train",
    "teacher.model": "train",
    "data.source": "write",
    "reference.model": "train",
}
# They describe the shared source's rows, and have had their effect on a written file.
_OF_A_SOURCE = ("prompt_key", "answer_key", "response_key", "every_turn", "strip_instruction")

Values = dict[str, Any]
about_stage = functools.partial(validation.about, "stage")


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: str
    # Every setting, in nested dictionaries, with `stage:NAME` still in them.
    values: Values

    def references(self) -> dict[str, str]:
        """Returns the stage that each key takes its value from."""
        return {
            key: section[field].removeprefix(OUTPUT_OF)
            for key, section, field in _places(self.values)
            if section[field].startswith(OUTPUT_OF)
        }

    def config(self, output_of: Callable[[str], Any]) -> Values:
        """Returns a plain config, in which each `stage:NAME` is `output_of(NAME)`."""
        values = plain(self.values)
        for _, section, field in _places(values):
            if section[field].startswith(OUTPUT_OF):
                section[field] = str(output_of(section[field].removeprefix(OUTPUT_OF)))
        return values

    def paths(self) -> dict[str, str]:
        return {key: section[field] for key, section, field in _places(self.values)}


Stages = Mapping[str, Stage]


def resolve(settings: schema.Settings) -> dict[str, Stage]:
    """Returns the stages in their order, with all their settings and references checked."""
    stages = merge(settings)
    for stage in stages.values():
        with about_stage(stage.name):
            _check_references(stage, stages)
            own = validation.resolve(stage.values, needs_teacher=stage.command == "train")
            is_simple = own.teacher.model and not own.tasks and not own.environment.name
            if stage.command == "write" and not is_simple:
                raise UserError(
                    "write needs one teacher.model and one data.source, with no tasks and no "
                    "environment. Set those two."
                )
    return stages


def merge(settings: schema.Settings) -> dict[str, Stage]:
    """Returns the stages in their order, with only the types of their settings checked."""
    by_order: dict[float, Stage] = {}
    shared = plain(dataclasses.replace(settings, stages={}))
    for name, own in settings.stages.items():
        if not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
            raise UserError(
                f"The stage {name!r} names a folder. Use lower-case letters, digits and _."
            )
        head, changes = _split(name, own)
        if head.order is None:
            raise UserError(
                f"The stage {name} has no place among the others. Set stages.{name}.order to a "
                "number: the lowest runs first."
            )
        if head.order in by_order:
            raise UserError(
                f"The stages {by_order[head.order].name} and {name} both have the order "
                f"{head.order:g}. Give each its own number."
            )
        with about_stage(name):
            validation.checked("", changes, schema.Settings)
            no_tasks: Values = {"tasks": {}} if head.command == "write" else {}
            values = _overlaid(_inherited(shared | no_tasks, changes), changes)
            if values["student"]["model"] == SHARED_TEACHER:
                values["student"]["model"] = shared["teacher"]["model"]
            values = plain(validation.checked("", values, schema.Settings))
        by_order[head.order] = Stage(name, head.command, values)
    stages = {stage.name: stage for _, stage in sorted(by_order.items())}
    if not any(stage.command == "train" for stage in stages.values()):
        raise UserError("No stage trains. Add one, or use the write command without stages.")
    return stages


def last_trained(stages: Stages) -> Stage:
    """Returns the stage whose student is the run's result."""
    return [stage for stage in stages.values() if stage.command == "train"][-1]


def first_hand(stages: Stages, name: str) -> str:
    """Returns the model or source that a stage's output descends from, and so has the shapes of."""
    stage = stages[name]
    section, field = ("student", "model") if stage.command == "train" else ("data", "source")
    value: str = stage.values[section][field]
    if value.startswith(OUTPUT_OF):
        return first_hand(stages, value.removeprefix(OUTPUT_OF))
    return value


def _split(name: str, own: Any) -> tuple[schema.StageKeys, Values]:
    """Returns the keys that only a stage has, and the settings that it changes."""
    if not isinstance(own, Mapping):
        raise UserError(f"stages.{name} is {own!r}, but it must be a dictionary, or None.")
    if "stages" in own:
        raise UserError(f"The stage {name} has stages of its own. List them all under stages.")
    keys = validation.field_types(schema.StageKeys)
    head = {key: value for key, value in own.items() if key in keys}
    changes = {key: value for key, value in own.items() if key not in keys}
    return validation.checked(f"stages.{name}", head, schema.StageKeys), changes


def _inherited(shared: Values, changes: Values) -> Values:
    """A stage inherits what it does not set, unless that belongs to something that it replaces."""
    values, defaults = plain(shared), plain(schema.Settings())

    def new(section: str, key: str) -> Any:
        return changes.get(section, {}).get(key, shared[section][key])

    def reset(section: str, *keys: str) -> None:
        values[section] |= {key: defaults[section][key] for key in keys}

    if new("student", "model") == SHARED_TEACHER:
        if not shared["teacher"]["model"]:
            raise UserError(f"student.model is {SHARED_TEACHER}, and that is empty. Set it.")
        values["student"] = {key: shared["teacher"][key] for key in shared["student"]}
        values["teacher"] = defaults["teacher"]
        reset("data", "privileged_key")
    if new("objective", "name") != shared["objective"]["name"]:
        reset("objective", *methods.keys_not_inherited(new("objective", "name")))
        if new("objective", "name") in schema.OBJECTIVES_WITHOUT_TEACHER:
            reset("reference", "model", "prompt")
    if new("responses", "writer") != shared["responses"]["writer"]:
        reset("responses", "student_share")
        reset("data", "response_key")
        reset("rollout", "max_age")
        if shared["responses"]["writer"] == "student":
            reset("responses", "hook", "max_context_tokens")
            reset("objective", "importance", "importance_min", "importance_max")
        if new("responses", "writer") == "data":
            reset("rollout", "stop_loops", "initial_max_new_tokens", "grow_steps")
    if new("eval", "sources") != shared["eval"]["sources"]:
        reset("eval", "per_source")
    has_own_data = new("data", "source") != shared["data"]["source"]
    if has_own_data or new("environment", "name") != shared["environment"]["name"]:
        reset("environment", "name", "options", "eval_options")
    if str(new("data", "source")).startswith(OUTPUT_OF):
        reset("data", *_OF_A_SOURCE)
    return values


def _overlaid(values: Values, changes: Mapping[str, Any]) -> Values:
    return values | {
        key: _overlaid(values[key], change)
        if isinstance(values.get(key), dict) and isinstance(change, Mapping)
        else change
        for key, change in changes.items()
    }


def _places(values: Values) -> Iterator[tuple[str, Values, str]]:
    """Yields each key that can take an output, with its dictionary and its name there."""
    owners = {"": values} | {f"tasks.{name}.": own for name, own in values["tasks"].items()}
    for prefix, owner in owners.items():
        for key in _MADE_BY:
            section, field = key.split(".")
            if field in owner.get(section, {}):
                yield prefix + key, owner[section], field


def _check_references(stage: Stage, stages: Stages) -> None:
    earlier = list(stages)[: list(stages).index(stage.name)]
    for key, name in stage.references().items():
        lead, command = f"{key} is {OUTPUT_OF}{name}", _MADE_BY[".".join(key.split(".")[-2:])]
        if name not in stages:
            hint = suggestion(name, earlier) or "Set it to another value."
            raise UserError(f"{lead}, and there is no such stage. {hint}")
        if name not in earlier:
            raise UserError(
                f"{lead}, which does not run before this one. Change its order, or that value."
            )
        if stages[name].command != command:
            made = "a data file" if command == "train" else "a model"
            raise UserError(f"{lead}, which makes {made}. Name a stage whose command is {command}.")
    for key, value in stage.paths().items():
        if value.startswith("shared:"):
            raise UserError(
                f"{key} is {value}. Only a stage's student.model can be {SHARED_TEACHER}; any "
                "other key is inherited if the stage leaves it out."
            )
