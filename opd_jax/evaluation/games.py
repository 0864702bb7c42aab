"""This chooses the games that an evaluation plays."""

import dataclasses
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from opd_jax.config import schema
from opd_jax.environments import Description, EnvironmentPool
from opd_jax.errors import UserError
from opd_jax.sampling.playing import Episode, open_pool
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

_TEST_SPLITS = {"alfworld": "valid_seen", "webshop": "test"}
_GAMES_IN_KEY = 4


def eval_options(settings: schema.Environment) -> dict[str, Any]:
    """A built-in environment that trains on its training split is evaluated on its test split."""
    split = _TEST_SPLITS.get(settings.name) if _split(settings.options) == "train" else None
    return settings.options | ({"split": split} if split else {}) | settings.eval_options


def _split(options: Mapping[str, Any]) -> Any:
    return options.get("split", "train")


@dataclasses.dataclass(frozen=True)
class Games:
    """These are the games of the seeds from 0 to `count`."""

    settings: schema.Environment
    description: Description
    count: int
    key: str = ""
    # How many of the first games training must leave out, if it has this set too.
    reserved: int = 0

    def identity(self) -> list[Any]:
        """Returns all of the environment that decides the episodes."""
        own = self.settings
        return [self.description.digest, eval_options(own), own.max_turns, own.history]


def key(pool: EnvironmentPool, options: Mapping[str, Any]) -> str:
    """Identifies a finite set of games by how its first ones begin. An endless set has no key.

    Options do not tell, since most of them leave the games as they are.
    """
    description = pool.describe()
    if not description.games:
        return ""
    turns = pool.reset({seed: seed for seed in range(min(_GAMES_IN_KEY, description.games))})
    starts = [(turn.observation, turn.kind) for turn in turns.values()]
    if len(set(starts)) == 1:  # The games may differ in their goals, which only prompts show.
        starts = [("".join(turn.prompts), turn.kind) for turn in turns.values()]
    return hashlib.sha256(repr([description.name, _split(options), starts]).encode()).hexdigest()


def training_key(settings: schema.Environment) -> str:
    with open_pool(settings, settings.options) as pool:
        return key(pool, settings.options)


def find(settings: schema.Settings) -> Games:
    """Where training has the same finite set of games, evaluation takes at most half of it."""
    own, options = settings.environment, eval_options(settings.environment)
    with open_pool(own, options) as pool:
        try:
            description, played = pool.describe(), key(pool, options)
        except UserError as error:
            if not (added := {k: v for k, v in options.items() if own.options.get(k) != v}):
                raise
            raise UserError(
                f"{error} For evaluation, environment.eval_options adds {added}."
            ) from error
    count = min(own.eval_games, description.games or own.eval_games)
    is_reserved = bool(played) and not settings.eval.allow_training
    if is_reserved and description.games and count > description.games // 2:
        is_shared = options == own.options or (
            _split(options) == _split(own.options) and played == training_key(own)
        )
        if is_shared:
            count = description.games // 2
            _log.info(
                "%s has one set of %d games, so evaluation takes %d and leaves the rest to "
                "training. eval.allow_training=True gives all of them to both.",
                *(description.name, description.games, count),
            )
    most = settings.eval.max_problems or count
    return Games(own, description, min(count, most), played, count * is_reserved)


def find_shared(settings: schema.Settings) -> dict[str, int]:
    """Returns what `find` would reserve, by key, but leaves a split of evaluation's own unread."""
    own = settings.environment
    if not own.eval_games or _split(eval_options(own)) != _split(own.options):
        return {}
    found = find(settings)
    return {found.key: found.reserved}


def transcript(episode: Episode, chat: ChatFormat) -> list[dict[str, Any]]:
    return [
        {
            "prompt": move.example.problem.text,
            "response": chat.decode(move.ids_T.tolist()),
            "action": move.answer.action,
            "observation": move.answer.observation,
            "valid": move.answer.valid,
        }
        for move in episode.moves
    ]
