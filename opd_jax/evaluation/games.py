"""Evaluation in an environment: which games are played, and what is kept of each episode."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.rollout.episodes import Episode
from opd_jax.tasks.environments import Description, EnvironmentPool
from opd_jax.text.chat import ChatFormat


def open_pool(settings: schema.Environment, evaluating: bool = False) -> EnvironmentPool:
    return EnvironmentPool(
        settings.name,
        settings.options | (settings.eval_options if evaluating else {}),
        history=settings.history,
        workers=settings.workers,
        timeout_seconds=settings.timeout_seconds,
    )


@dataclasses.dataclass(frozen=True)
class Games:
    """The games of the seeds from 0 to `count`."""

    settings: schema.Environment
    description: Description
    count: int

    def identity(self) -> list[Any]:
        """All of the environment that decides the episodes."""
        own = self.settings
        options = own.options | own.eval_options
        return [self.description.digest, options, own.max_turns, own.history]


def find(settings: schema.Environment, most: int) -> Games:
    """`most` is another limit, or 0."""
    with open_pool(settings, evaluating=True) as pool:
        try:
            description = pool.describe()
        except UserError as error:
            if not settings.eval_options:
                raise
            raise UserError(
                f"{error} For evaluation, environment.eval_options adds {settings.eval_options}."
            ) from error
    limits = (settings.eval_games, description.games, most)
    return Games(settings, description, min(limit for limit in limits if limit))


def outcome(episode: Episode) -> dict[str, Any]:
    """A lost episode is no success."""
    latest, kinds = episode.latest, [move.answer.kind for move in episode.moves]
    return {
        "seed": episode.seed,
        "kind": next(filter(None, (latest.kind, *kinds)), ""),
        "success": latest.success,
        "score": latest.score,
        "turns": len(episode.moves),
        "invalid_actions": sum(not move.answer.valid for move in episode.moves),
        "failure": latest.failure,
        "overflowed": episode.overflowed,
    }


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


def losses(outcomes: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """How many episodes ended early, by cause."""
    return {
        "failed": sum(row["failure"] is not None for row in outcomes),
        "overflowed": sum(row["overflowed"] for row in outcomes),
    }
