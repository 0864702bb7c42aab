"""Plays a game in TextWorld's PDDL engine, with ALFWorld's names for things.

The engine parses the same text again at every move, translates a problem four times for one
reset, and loads a copy of a 34 MB library for each game. `_shortcuts` removes those repeats and
changes no text.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from opd_jax.errors import UserError, first_line

_INSTALL = "Install the extra: pip install '.[alfworld]' in opd_jax's folder."

try:
    import alfworld
    import fast_downward
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs.pddl import PddlEnv, logic, textgen
except ImportError as error:
    raise UserError(f"ALFWorld cannot be imported: {first_line(error)}. {_INSTALL}") from None

# Earlier versions pass the expressions in a game file's grammar to eval().
if not hasattr(textgen, "CSGExpressionError"):
    raise UserError(f"This version of textworld would run code from game files. {_INSTALL}")


KINDS = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
SPLITS = ("train", "valid_seen", "valid_unseen")
# Where the grammar in ALFWorld's package leaves room for the goal.
GOAL_SLOT = "UNKNOWN GOAL"


@dataclasses.dataclass(frozen=True)
class Game:
    """Its grammar keeps `GOAL_SLOT`, so that all games share one and it is parsed once."""

    origin: str
    kind: str
    goal: str
    problem: str
    domain: str
    grammar: str


class Play:
    """Plays a game once."""

    # The planner's library holds one game's state, and all plays in a process share it.
    _loaded: ClassVar["Play | None"] = None

    def __init__(self, game: Game) -> None:
        Play._loaded = None
        self._operators: list[int] = []
        with _loading(game), _shortcuts():
            self._engine = PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True))
            AlfredDemangler(self._engine).load(
                {"pddl_domain": game.domain, "grammar": game.grammar, "pddl_problem": game.problem}
            )
            self._show(self._engine.reset())
        self.text: str = self.text.replace(GOAL_SLOT, game.goal)
        Play._loaded = self

    def step(self, command: str) -> bool:
        """Returns whether the game accepted the command."""
        if Play._loaded is not self:
            library = self._engine.downward_lib
            library.load_sas(self._engine._pddl_state.sas.encode())
            for operator in self._operators:
                library.apply_operator(operator, None)
            Play._loaded = self
        with _shortcuts():
            self._show(self._engine.step(command)[0])
        if (action := self._engine.state["_last_action"]) is not None:
            self._operators.append(action.id)
        return action is not None

    def _show(self, state: Any) -> None:
        self.text = state.feedback
        self.commands: list[str] = state["admissible_commands"]
        self.won: bool = state["won"]


@functools.cache
def packaged_rules() -> tuple[str, str]:
    """Returns the domain and the grammar that ALFWorld's package ships."""
    domain, grammar = Path(alfworld.ALFRED_PDDL_PATH), Path(alfworld.ALFRED_TWL2_PATH)
    return domain.read_text(encoding="utf-8"), grammar.read_text(encoding="utf-8")


def warm_up(game: Game) -> None:
    with _loading(game):
        _library()
        _rules(domain=game.domain, grammar=game.grammar)


@contextlib.contextmanager
def _loading(game: Game) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # The planner exits on some faults in a problem.
        raise UserError(f"ALFWorld cannot load {game.origin}: {first_line(error)}.") from error


@contextlib.contextmanager
def _shortcuts() -> Iterator[None]:
    with (
        mock.patch.multiple(fast_downward, load_lib=_library, pddl2sas=_translate),
        mock.patch.multiple(logic, GameLogic=_rules),
        mock.patch.multiple(textgen, _parse_and_convert=_symbols, copy_context=_copy_context),
        mock.patch.multiple(textworld.logic.Rule, parse_conjunctive_query=_query),
        mock.patch.multiple(sys, argv=sys.argv),  # The translator overwrites it.
    ):
        yield


_library = functools.cache(fast_downward.load_lib)
_rules = functools.lru_cache(8)(logic.GameLogic)
_symbols = functools.cache(textgen._parse_and_convert)
_query = functools.cache(textworld.logic.Rule.parse_conjunctive_query)
_translation = functools.lru_cache(1)(fast_downward.pddl2sas)


def _translate(domain: str, problem: str, verbose: bool, optimize: bool = False) -> tuple[Any, str]:
    # The optimised translation only serves the planner's search, which nothing here asks for.
    return (None, "") if optimize else _translation(domain, problem)


def _copy_context(context: dict[str, Any]) -> dict[str, Any]:
    """Copies a context but for its entities, which nothing changes. The original copies all."""
    return context | {"variables": dict(context["variables"]), "mapping": dict(context["mapping"])}
