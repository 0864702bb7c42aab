"""Reads the games in an ALFWorld data folder."""

import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from opd_jax.environments.alfworld.engine import GOAL_SLOT, KINDS, Game
from opd_jax.errors import UserError, first_line

_GAME_FILE = "game.tw-pddl"
_RELEASE = "json_2.1.1"
_GOAL = re.compile(r'Your task is to: ((?:[^"\\]|\\.)+?)\.?"')
_FIX = 'Run alfworld-download, or set the option data to its folder or to "generated".'


def default_folder() -> Path | None:
    """Returns where `alfworld-download` puts the games, if the user named it or it has any."""
    usual = Path("~/.cache/alfworld").expanduser()
    # Importing alfworld creates the usual folder and sets the variable to it.
    named = Path(os.environ.get("ALFWORLD_DATA") or usual).expanduser()
    return named if named != usual or (usual / _RELEASE).is_dir() else None


class PublishedGames:
    """Lists a split's solvable games, in a shuffled order that only their content decides."""

    def __init__(self, folder: Path, split: str, kinds: tuple[str, ...]) -> None:
        root = _split_folder(folder, split)
        listed = [entry for entry in _catalogue(root) if entry[1] in kinds]
        if not listed:
            raise UserError(f"{root} has no solvable {_GAME_FILE} of the chosen kinds. {_FIX}")
        self._paths = [path for _, _, path in listed]
        self.count = len(listed)
        self.kinds = tuple(kind for kind in kinds if any(entry[1] == kind for entry in listed))
        self.fingerprint = hashlib.sha256(b"".join(entry[0] for entry in listed)).hexdigest()

    def game(self, seed: int) -> Game:
        path = self._paths[seed % self.count]
        if (game := read_game(path)) is None:
            raise UserError(f"{path} has changed since the run began. Start it again.")
        return game


def read_game(path: Path) -> Game | None:
    """Reads a game, or returns None for one that ALFWorld itself leaves out."""
    # Its engine supports neither sliced objects nor movable receptacles.
    if re.search("movable|Sliced", path.parent.parent.name):
        return None
    data = _json_object(path)
    if not data.get("solvable", True):
        return None
    for key in ("pddl_domain", "grammar", "pddl_problem"):
        if not isinstance(data.get(key), str) or not data[key].strip():
            raise _broken(path, f"it has no text under {key}")
    if (kind := _kind(path)) not in KINDS:
        return None
    grammar = data["grammar"]
    if (match := _GOAL.search(grammar)) is None or match[1] == GOAL_SLOT:
        raise _broken(path, 'its grammar has no goal after "Your task is to:"')
    try:
        goal = json.loads(f'"{match[1]}"')
    except ValueError as error:
        raise _broken(path, f"its goal is no JSON string ({first_line(error)})") from None
    grammar = grammar[: match.start(1)] + GOAL_SLOT + grammar[match.end(1) :]
    return Game(str(path), kind, goal, data["pddl_problem"], data["pddl_domain"], grammar)


def _split_folder(folder: Path, split: str) -> Path:
    if not folder.is_dir():
        raise UserError(f"ALFWorld's data folder {folder} does not exist. {_FIX}")
    for candidate in (folder / _RELEASE / split, folder / split):
        if candidate.is_dir():
            return candidate.absolute()
    raise UserError(f"{folder} has neither {_RELEASE}/{split} nor {split}. {_FIX}")


@functools.cache
def _catalogue(root: Path) -> list[tuple[bytes, str, Path]]:
    """Returns each game's hash, kind and file. All instances in a process share one reading."""
    entries = []
    for folder, _, files in os.walk(root, followlinks=True):
        if _GAME_FILE in files and (game := read_game(path := Path(folder, _GAME_FILE))):
            content = "\0".join((game.kind, game.goal, game.problem, game.domain, game.grammar))
            entries.append((hashlib.sha256(content.encode()).digest(), game.kind, path))
    return sorted(entries)


def _kind(path: Path) -> object:
    # A task's folder starts with its type, which spares reading the far longer trajectory.
    if (kind := path.parent.parent.name.partition("-")[0]) in KINDS:
        return kind
    trajectory = path.with_name("traj_data.json")
    if trajectory.is_file() and (kind := _json_object(trajectory).get("task_type", "")):
        return kind
    raise _broken(path, f"no {trajectory.name} beside it gives its task_type")


def _json_object(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _broken(path, first_line(error)) from None
    if not isinstance(data, dict):
        raise _broken(path, "it is no JSON object")
    return data


def _broken(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} cannot be used: {cause}. Remove that game, or run alfworld-download --force."
    )
