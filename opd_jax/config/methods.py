"""Checks which choices of writer, teacher and objective go together."""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction

from opd_jax.config import schema, templates
from opd_jax.errors import UserError, suggestion

# The needs of an objective that the student meets alone.
STUDENT_NEEDS = frozenset({"likelihood", "advantage", "position", "reward", "weight"})
_BUILT_IN_NEEDS = {"sft": {"likelihood"}, "grpo": {"advantage"}}
# The keys of `objective` that mean something only beside a teacher.
_DISTILLATION_KEYS = (
    *("support", "add_sampled", "gamma", "anchor_share", "clip_advantage"),
    *("weight", "reward_weight", "reward_options"),
)


def keys_not_inherited(name: object) -> tuple[str, ...]:
    """Returns the keys of `objective` that start afresh where a task or a stage names this one."""
    return ("options", *(_DISTILLATION_KEYS if name in schema.OBJECTIVES_WITHOUT_TEACHER else ()))


def completed(settings: schema.Settings) -> schema.Settings:
    """Returns the settings with the defaults that depend on the method."""
    objective = settings.objective
    # Its responses were not drawn from the student, so the sampler's temperature has no part.
    if objective.name == "sft" and not objective.student_temperature:
        objective = dataclasses.replace(objective, student_temperature=1.0)
    return _with_self_as_teacher(dataclasses.replace(settings, objective=objective))


def _with_self_as_teacher(settings: schema.Settings) -> schema.Settings:
    """A student that teaches itself has its own chat settings, where the teacher's are unset."""
    student, teacher = settings.student, settings.teacher
    if teacher.weights == "own":
        return settings
    teacher = dataclasses.replace(
        teacher,
        model=teacher.model or student.model,
        system_prompt=teacher.system_prompt or student.system_prompt,
        template_kwargs=student.template_kwargs | teacher.template_kwargs,
        strip_think=teacher.strip_think or student.strip_think,
    )
    return dataclasses.replace(settings, teacher=teacher)


def is_student_at_start(settings: schema.Settings) -> bool:
    """Returns whether the teacher has the weights that the student began with."""
    teacher = settings.teacher
    return teacher.weights in ("own", "initial") and teacher.model == settings.student.model


def _needs(objective: schema.Objective) -> set[str] | None:
    """Returns None for a saved config's custom objective, which is only a name."""
    if not isinstance(objective.name, str):
        return set(getattr(objective.name, "needs", {"support"}))
    is_custom = objective.name.startswith(schema.CUSTOM)
    return None if is_custom else _BUILT_IN_NEEDS.get(objective.name, {"support"})


def check(settings: schema.Settings) -> None:
    """Checks a task that is to be trained."""
    needs = _needs(settings.objective) or set()
    _check_teacher(settings, is_scored=bool(needs - STUDENT_NEEDS))
    _check_writer(settings)
    _check_tail(settings)
    if settings.objective.reward_weight:
        needs = needs | {"advantage"}
    _check_own_responses(settings, needs)
    if "advantage" in needs and (
        settings.rollout.group_size < 2 or not settings.rollout.temperature
    ):
        raise UserError(
            "Rewards are compared between different responses to one prompt. Set "
            "rollout.group_size to 2 or more, and rollout.temperature above 0."
        )
    if settings.lora.rank and not settings.lora.targets:
        raise UserError(f"lora.targets is empty. Choose from: {', '.join(schema.LORA_TARGETS)}.")
    for target in sorted(set(settings.lora.targets) - set(schema.LORA_TARGETS)):
        raise UserError(f"lora.targets names {target}. {suggestion(target, schema.LORA_TARGETS)}")


def check_together(tasks: Sequence[schema.Settings]) -> None:
    averages = {task.teacher.ema_decay if task.teacher.weights == "ema" else None for task in tasks}
    if len(averages) > 1:
        raise UserError(
            "Tasks share one student, and so one moving average. Set teacher.weights=ema and "
            "teacher.ema_decay for all tasks or for none."
        )
    read = {task.reference for task in tasks if _may_read_reference(task.objective)}
    if {task.reference for task in tasks} - read - {schema.Reference()}:
        raise UserError(
            "reference.* is set, but the objective reads no reference model. Remove it, or use an "
            'objective that needs "reference", or objective.anchor_share.'
        )


def _may_read_reference(objective: schema.Objective) -> bool:
    needs = _needs(objective)
    return needs is None or "reference" in needs or objective.anchor_share > 0


def check_mixture(tasks: Mapping[str, schema.Settings]) -> None:
    """Checks tasks that share each step."""
    if len(tasks) < 2:
        raise UserError("mix_tasks needs two or more tasks. Add them to tasks, or turn it off.")
    if len({task.train.updates_per_rollout for task in tasks.values()}) > 1:
        raise UserError(
            "With mix_tasks, all tasks share each update. Give them one train.updates_per_rollout."
        )
    for name, task in tasks.items():
        if task.rollout.max_age or task.responses.student_share:
            key = "rollout.max_age" if task.rollout.max_age else "responses.student_share"
            raise UserError(
                f"With mix_tasks, every step is made in the same way, and {key} of the task {name} "
                "makes it depend on the other steps. Set it to 0, or mix_tasks=False."
            )
        if task.mesh.offload_teachers:
            raise UserError(
                "With mix_tasks, every step needs all teachers, so none is idle. "
                "Set mesh.offload_teachers=False, or mix_tasks=False."
            )


def mixed_prompts(
    settings: schema.Settings, tasks: Mapping[str, schema.Settings]
) -> dict[str, int]:
    """Returns each task's prompts in a mixed step: its share of its `rollout.prompts`, rounded.

    Where all tasks have the same `rollout.prompts`, they add up to that.
    """
    weights = {name: Fraction(str(settings.tasks[name]["weight"])) for name in tasks}
    found, before = {}, Fraction(0)
    for name, task in tasks.items():
        after = before + weights[name] / sum(weights.values())
        prompts, size = task.rollout.prompts, task.rollout.group_size
        found[name], before = round(prompts * after) - round(prompts * before), after
        if not found[name] or found[name] * size % task.train.updates_per_rollout:
            raise UserError(
                f"With mix_tasks, the task {name} gets {found[name]} of {prompts} prompts a step, "
                "and each update needs equally many of its responses, at least one. Raise "
                f"rollout.prompts or tasks.{name}.weight, or lower train.updates_per_rollout."
            )
    return found


def _check_teacher(settings: schema.Settings, is_scored: bool) -> None:
    teacher, key = settings.teacher, settings.data.privileged_key
    if not teacher.model and (is_scored or schema.WRITERS[settings.responses.writer].teacher):
        raise UserError(
            "teacher.model is empty. Set it to a hub name or a model's folder, or let the student "
            "teach itself with teacher.weights."
        )
    if teacher.weights != "own" and teacher.model != settings.student.model:
        raise UserError(
            f"teacher.weights={teacher.weights} makes the student its own teacher, but "
            f"teacher.model is {teacher.model}. Set teacher.model='', or teacher.weights=own."
        )
    if settings.precision.int8_teacher and teacher.model == settings.student.model:
        raise UserError(
            "precision.int8_teacher is for a teacher with weights of its own, and this one has the "
            "student's. Set precision.int8_teacher=False."
        )
    if "{privileged}" in teacher.template and not key:
        raise UserError(
            "teacher.template has {privileged}, and nothing fills it. Set data.privileged_key to "
            "the column that only the teacher may read."
        )
    if key and settings.environment.name:
        raise UserError(
            "data.privileged_key names a column, and an environment has none. Leave it empty, and "
            "tell the teacher more through teacher.system_prompt or teacher.template."
        )
    named = {*templates.places(teacher.template)}
    if "privileged" not in named and not named.issuperset(settings.data.privileged_columns):
        raise UserError(
            "data.privileged_key is set, but the teacher would not see that column. Give it a "
            "place, as in teacher.template='{problem} A correct solution is: {privileged}'."
        )


def _check_writer(settings: schema.Settings) -> None:
    responses = settings.responses
    if responses.writer == "student" and responses.student_share:
        *others, last = (writer for writer in schema.WRITERS if writer != "student")
        raise UserError(
            "responses.student_share mixes the student's responses with another writer's. "
            f"Set responses.writer to {', '.join(others)} or {last}."
        )
    if responses.writer != "student" and settings.environment.name:
        raise UserError(
            f"responses.writer is {responses.writer}, but in an environment the student acts. "
            "Set responses.writer=student for it."
        )
    if responses.writer != "data" and settings.data.response_key:
        raise UserError(
            f"data.response_key is set, but responses.writer is {responses.writer}, so the column "
            "would go unread. Set responses.writer=data."
        )
    if responses.writer == "data" and settings.rollout.group_size > 1:
        raise UserError(
            "With responses.writer=data a row has one response. Set rollout.group_size=1 and "
            f"rollout.prompts={settings.rollout.rows}."
        )
    for key, places in schema.WRITER_TEMPLATES.items():
        for place in places:
            if f"{{{place}}}" not in getattr(responses, key):
                raise UserError(f"responses.{key} has no {{{place}}}. Add it.")


def _check_tail(settings: schema.Settings) -> None:
    rollout, writer = settings.rollout, settings.responses.writer
    if bool(rollout.initial_max_new_tokens) != bool(rollout.grow_steps):
        raise UserError(
            "A cap that grows needs rollout.initial_max_new_tokens, where it starts, and "
            "rollout.grow_steps, when it reaches rollout.max_new_tokens. Set both or neither."
        )
    if settings.responses.writers == ["data"] and (rollout.stop_loops or rollout.grow_steps):
        raise UserError(
            "With responses.writer=data nothing is sampled, so no loop stops and no cap grows. "
            "Turn off rollout.stop_loops, rollout.initial_max_new_tokens and rollout.grow_steps."
        )
    if rollout.max_age and settings.environment.name:
        raise UserError(
            "rollout.max_age carries responses into later steps, but an episode's state is in its "
            "environment, which a checkpoint cannot hold. Set rollout.max_age=0 for it."
        )
    if rollout.max_age and writer != "student":
        raise UserError(
            "rollout.max_age carries the student's own responses from each step into the next, but "
            f"responses.writer is {writer}. Set rollout.max_age=0, or responses.writer=student."
        )


def _check_own_responses(settings: schema.Settings, needs: set[str]) -> None:
    """Checks what works only on responses that the student has sampled."""
    responses, objective = settings.responses, settings.objective
    if responses.hook and settings.environment.name:
        raise UserError(
            "responses.hook sees responses to one prompt, and an environment has episodes of many "
            "turns. Set responses.hook=None for it."
        )
    users = {
        "A reward's gradient": "advantage" in needs,
        "responses.hook": responses.hook,
        'An objective that needs "reward"': "reward" in needs,
        "objective.importance": objective.importance != "off" and not responses.student_share,
    }
    for user, is_set in users.items():
        if is_set and responses.writer != "student":
            raise UserError(
                f"{user} is for the student's own responses, but responses.writer is "
                f"{responses.writer}. Remove it, or set responses.writer=student."
            )
    if responses.max_context_tokens and not responses.hook:
        raise UserError("responses.max_context_tokens is for responses.hook. Set both or neither.")
    usual = schema.Objective.importance_min, schema.Objective.importance_max
    if (
        objective.importance == "off"
        and (objective.importance_min, objective.importance_max) != usual
    ):
        raise UserError(
            "objective.importance_min and importance_max do nothing while objective.importance is "
            "off. Set it to clip or mask."
        )
