"""This recognises an evaluation's problems among those of a training set.

A problem has two keys: one of all its messages, and one of its last user message. Neither depends
on templates, known instructions, whitespace or letter case.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opd_jax.data.problem import Problem, last_user_turn
from opd_jax.data.problem_table import ProblemTable, messages_key, text_key

Keys = frozenset[int]

# A message that ends more conversations than this, such as "Go on.", is not their problem.
_MOST_CONVERSATIONS = 8


def keys(problems: Sequence[Problem]) -> np.ndarray:
    """Returns both keys of each problem, as [problems, 2]."""
    if isinstance(problems, ProblemTable):
        return np.stack([problems.messages_keys, problems.text_keys], 1)
    pairs = []
    for problem in problems:
        messages = list(problem.messages)
        messages[last_user_turn(messages)] = {"content": problem.text}
        pairs.append((messages_key(messages, problem.fields), text_key(problem.text)))
    return np.array(pairs, np.uint64).reshape(-1, 2)


def identifying(keys_N2: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Keys:
    """Returns the keys by which some rows of a source are recognised, there or anywhere else."""
    whole_R, last_R = keys_N2[rows].T
    endings = np.unique(keys_N2[np.isin(keys_N2[:, 1], last_R)], axis=0)[:, 1]
    endings, conversations = np.unique(endings, return_counts=True)
    return frozenset(whole_R.tolist() + endings[conversations <= _MOST_CONVERSATIONS].tolist())


def among(keys_N2: np.ndarray, wanted: Keys) -> np.ndarray:
    """Tells for each problem whether it has one of the wanted keys."""
    return np.isin(keys_N2, np.fromiter(wanted, np.uint64)).max(1)


def as_text(wanted: Keys) -> str:
    """Returns one line for a JSON file, whose readers may round such large numbers."""
    return " ".join(f"{key:x}" for key in sorted(wanted))


def from_text(text: str) -> Keys:
    return frozenset(int(key, 16) for key in text.split())


@dataclasses.dataclass(frozen=True)
class Reserved:
    """This is what evaluations score, and so what no training may draw."""

    # Both are under the names that a message gives them.
    heldout: Mapping[str, Keys] = dataclasses.field(default_factory=dict)
    benchmarks: Mapping[str, Keys] = dataclasses.field(default_factory=dict)
    # For a finite set of games, by its key: how many of the first ones.
    games: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # For one stage: the prompts that the others leave out for it, of which it holds out its own.
    among: Keys = frozenset()

    def __or__(self, other: "Reserved") -> "Reserved":
        games = {
            key: max(self.games.get(key, 0), other.games.get(key, 0))
            for key in (*self.games, *other.games)
        }
        return Reserved(
            {**self.heldout, **other.heldout}, {**self.benchmarks, **other.benchmarks}, games
        )

    @property
    def problems(self) -> dict[str, Keys]:
        return {**self.benchmarks, **self.heldout}

    @property
    def keys(self) -> Keys:
        return Keys().union(*self.problems.values())

    def of(self, owner: str) -> "Reserved":
        """Returns the same under names that say whose it is, as in "of the task math"."""
        heldout, benchmarks = (
            {f"{name} of {owner}": found for name, found in part.items()}
            for part in (self.heldout, self.benchmarks)
        )
        return Reserved(heldout, benchmarks, self.games)

    def as_plain_data(self) -> dict[str, Any]:
        return {
            "heldout": {name: as_text(found) for name, found in self.heldout.items()},
            "benchmarks": {name: as_text(found) for name, found in self.benchmarks.items()},
            "games": dict(self.games),
        }

    @classmethod
    def from_plain_data(cls, saved: Mapping[str, Any]) -> "Reserved":
        heldout, benchmarks = (
            {name: from_text(text) for name, text in saved[part].items()}
            for part in ("heldout", "benchmarks")
        )
        return cls(heldout, benchmarks, saved["games"])
