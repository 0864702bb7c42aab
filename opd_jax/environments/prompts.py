"""Writes a turn's prompt."""

import string
from collections.abc import Callable

from opd_jax.environments.protocol import Situation
from opd_jax.errors import UserError, first_line, suggestion

# The names in the paper's code, so that a template that a teacher was trained on works unchanged.
_FIELDS = (
    "task_description",
    "current_observation",
    "admissible_actions",
    "available_actions",
    "action_history",
    "history_length",
    "step_count",
    "current_step",
)


def default_prompt(situation: Situation) -> str:
    lines = [f"Your goal: {situation.goal}"] if situation.goal else []
    for number, observation, action in _numbered_history(situation):
        lines += [f"Observation {number}: {observation}", f"Action {number}: {action}"]
    lines.append(f"Current observation: {situation.observation}")
    if situation.admissible:
        lines.append(f"Admissible actions: {', '.join(map(repr, situation.admissible))}")
    lines.append("Reason inside <think></think>, then give one action inside <action></action>.")
    return "\n".join(lines)


class PromptForm:
    """Writes prompts in the paper's form.

    Args:
        template: A format string, for a turn with history.
        first_template: For a turn without.
        list_actions: Writes the admissible actions as one string.
    """

    def __init__(
        self, template: str, first_template: str, list_actions: Callable[[tuple[str, ...]], str]
    ) -> None:
        self._template = _checked("template", template)
        self._first_template = _checked("first_template", first_template)
        self._list_actions = list_actions

    def __call__(self, situation: Situation) -> str:
        actions = self._list_actions(situation.admissible)
        fields = {
            "task_description": situation.goal,
            "current_observation": situation.observation,
            "admissible_actions": actions,
            "available_actions": actions,
            "action_history": "\n".join(
                f"[Observation {number}: '{observation}', Action {number}: '{action}']"
                for number, observation, action in _numbered_history(situation)
            ),
            "history_length": len(situation.history),
            "step_count": situation.steps,
            "current_step": situation.steps + 1,
        }
        # A first template may rely on the first observation for the goal. Later ones lack it.
        has_goal = situation.steps == 0 or "{task_description" in self._first_template
        first = has_goal and not situation.history
        return (self._first_template if first else self._template).format(**fields)


def _numbered_history(situation: Situation) -> list[tuple[int, str, str]]:
    oldest = situation.steps - len(situation.history) + 1
    return [(number, *entry) for number, entry in enumerate(situation.history, oldest)]


def _checked(option: str, template: str) -> str:
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template)]
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The option {option} is no format string: {first_line(error)}. "
            "Write a literal brace twice."
        ) from None
    for field in fields:
        if field is not None and field not in _FIELDS:
            raise UserError(
                f"The option {option} has the unknown field {{{field}}}. "
                + suggestion(field, _FIELDS)
            )
    if "current_observation" not in fields:
        raise UserError(f"The option {option} must contain {{current_observation}}.")
    return template
