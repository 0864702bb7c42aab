"""This module says what an objective declares, what it is given, and what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from opd_jax.errors import UserError, suggestion

Metrics = dict[str, jax.Array]

# What each need provides. Only what an objective declares is computed.
PROVIDES = {
    "support": ("ids", "in_support", "log_p_hat", "log_q_hat"),
    "normalisers": ("log_p", "log_q"),
    "tail": ("log_p_tail", "log_q_tail"),
    "vocabulary": ("log_p_all", "log_q_all"),
    "entropy": ("student_entropy", "teacher_entropy"),
    "sampled": ("token", "log_p_sampled", "log_q_sampled"),
    "returns": ("return_to_go", "ratio"),
    "position": ("position", "length"),
    "likelihood": ("log_p_token",),
    "advantage": ("advantage", "ratio"),
    "reward": ("reward", "has_reward"),
    "weight": ("weight",),
    "reference": ("log_ref", "log_ref_all", "log_ref_sampled"),
}
# What these fields need beside the need that provides them.
ALSO_NEEDS = {
    **dict.fromkeys((*PROVIDES["normalisers"], *PROVIDES["tail"], "log_ref"), "support"),
    "log_ref_all": "vocabulary",
    "log_ref_sampled": "sampled",
}


class LossInputs:
    """This is what an objective gets for one position of a response.

    Its fields depend on [the objective's needs](extending.md#your-own-objective). In their names, p
    is the student and q the teacher. Log-probabilities are float32, and unused entries have the
    floor of -1e4, so they drop out of any sum that is weighted by p or q.
    """

    # "support": [K] each, with both models renormalised on the support.
    ids: jax.Array
    in_support: jax.Array
    log_p_hat: jax.Array
    log_q_hat: jax.Array
    # "normalisers", with "support": the same entries, normalised over the whole vocabulary.
    log_p: jax.Array
    log_q: jax.Array
    # "tail", with "support": the mass outside the support.
    log_p_tail: jax.Array
    log_q_tail: jax.Array
    # "vocabulary": [V] each.
    log_p_all: jax.Array
    log_q_all: jax.Array
    # "entropy": in nats.
    student_entropy: jax.Array
    teacher_entropy: jax.Array
    # "sampled": the token that the student wrote.
    token: jax.Array
    log_p_sampled: jax.Array
    log_q_sampled: jax.Array
    # "returns": the sum of log(p / q) from this token on, discounted by `objective.gamma` and
    # frozen at the policy that sampled; and the token's probability now, over that policy's.
    return_to_go: jax.Array
    ratio: jax.Array
    # "position": counted from 0, and the response's length.
    position: jax.Array
    length: jax.Array
    # "likelihood": of the response's token, over the student's own vocabulary. It needs no teacher.
    log_p_token: jax.Array
    # "advantage": the response's reward against its group's. `ratio` comes with it.
    advantage: jax.Array
    # "reward": the grader's number or the episode's score. Where there is none, it is 0.
    reward: jax.Array
    has_reward: jax.Array
    # "weight": what `responses.hook` gave the response, or 1. The loss is multiplied by it anyway.
    weight: jax.Array
    # "reference": `reference.model`'s, with no gradient and normalised over the whole vocabulary.
    # They come with "support", "vocabulary" and "sampled".
    log_ref: jax.Array
    log_ref_all: jax.Array
    log_ref_sampled: jax.Array

    def __init__(self, **arrays: jax.Array) -> None:
        self.__dict__.update(arrays)

    def __getattr__(self, name: str) -> Any:
        for need, names in PROVIDES.items():
            if name in names:
                needs = " and ".join(f'"{own}"' for own in (ALSO_NEEDS.get(name), need) if own)
                raise UserError(f"The objective reads {name}. Add {needs} to its @objective(...).")
        raise AttributeError(f"LossInputs has no {name}. {suggestion(name, self.__annotations__)}")


def source_of(function: Callable[..., Any]) -> str:
    """Returns a function's text, or an empty string if it cannot be read."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


class LossFunction:
    """An objective is a function of `LossInputs` and keyword options, with what it needs."""

    def __init__(self, function: Callable[..., Any], needs: frozenset[str]) -> None:
        self.function, self.needs = function, needs
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        # Read now: the file may have been edited by the time a run starts.
        self.source = source_of(function)

    def __call__(self, inputs: LossInputs, **options: Any) -> Any:
        return self.function(inputs, **options)

    def __repr__(self) -> str:
        return f"<objective {self.__name__}>"

    def check_options(self, options: Mapping[str, Any]) -> None:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        for name in options:
            if name not in named and not any(p.kind == p.VAR_KEYWORD for p in parameters):
                fix = suggestion(name, named) if named else "It has no options: remove that one."
                raise UserError(f"The objective {self.__name__} has no option {name}. {fix}")
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in options:
                raise UserError(
                    f"The objective {self.__name__} needs {name}. Set objective.options.{name}."
                )


def objective(*needs: str) -> Callable[[Callable[..., Any]], LossFunction]:
    """Makes an objective of a function `f(inputs: LossInputs, **options)`, as a decorator.

    `needs` name the inputs to compute. The function returns one position's loss, and may add a
    dictionary of scalar metrics. Pass it as `objective.name`, or to `token_loss`.
    """
    if not needs or not all(isinstance(need, str) for need in needs):
        raise UserError('Name what the objective needs, as in @opd_jax.objective("support").')
    for need in needs:
        if need not in PROVIDES:
            raise UserError(f"An objective cannot need {need!r}. {suggestion(need, PROVIDES)}")
    return lambda function: LossFunction(function, frozenset(needs))
