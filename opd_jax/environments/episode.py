"""One episode inside a worker: responses in, turns out."""

import collections
import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opd_jax.environments import actions, prompts
from opd_jax.environments.protocol import Environment, Observation, Situation, Turn


class Episode:
    """Turns hold only built-in types, so that the parent never imports a user's code."""

    def __init__(self, environment: Environment, seed: int, history: int) -> None:
        self.environment = environment
        self._seed = seed
        self._history: collections.deque[tuple[str, str]] = collections.deque(maxlen=history)
        self._generators = GlobalGenerators(seed)
        self._steps = 0
        self._text = self._goal = self._kind = ""

    def reset(self) -> Turn:
        with self._generators.in_use():
            return self._turn(self.environment.reset(self._seed), "", True)

    def step(self, response: str) -> Turn:
        with self._generators.in_use():
            parsed = self._hook("parse", actions.tagged_action)(response)
            action = actions.tail(response) if parsed is None else _text_from("parse", parsed)
            self._history.append((self._text, action))
            self._steps += 1
            return self._turn(self.environment.step(action), action, parsed is not None)

    def _hook(self, name: str, default: Callable[[Any], object]) -> Callable[[Any], object]:
        # A class may well keep a string of its own under `prompt`.
        return own if callable(own := getattr(self.environment, name, None)) else default

    def _turn(self, seen: Observation, action: str, well_formed: bool) -> Turn:
        if not isinstance(seen, Observation):
            raise TypeError(f"reset and step must return an Observation, not {seen!r:.80}")
        self._text = _plain(seen.text)
        self._goal = _plain(seen.goal) or self._goal
        self._kind = _plain(seen.kind) or self._kind
        done = bool(seen.done or seen.success)
        return Turn(
            prompts=() if done else self._prompts(tuple(seen.admissible)),
            observation=self._text,
            action=action,
            done=done,
            success=bool(seen.success),
            score=float(bool(seen.success) if seen.score is None else seen.score),
            valid=well_formed and bool(seen.valid),
            kind=self._kind,
        )

    def _prompts(self, admissible: tuple[str, ...]) -> tuple[str, ...]:
        write = self._hook("prompt", prompts.default_prompt)
        history = tuple(self._history)
        situations = (
            Situation(self._goal, self._text, admissible, history[dropped:], self._steps)
            for dropped in range(len(history) + 1)
        )
        return tuple(_text_from("prompt", write(situation)) for situation in situations)


class GlobalGenerators:
    """A state of its own for `random` and `numpy.random`, which a worker's episodes would share."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._python = random.Random(seed).getstate()
        self._numpy: Any = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        random.setstate(self._python)
        # Only an environment that uses NumPy pays for its import.
        if numpy := sys.modules.get("numpy"):
            if self._numpy is None:
                numpy.random.seed(self._seed % 2**32)
            else:
                numpy.random.set_state(self._numpy)
        yield
        self._python = random.getstate()
        if numpy := sys.modules.get("numpy"):
            self._numpy = numpy.random.get_state()


def _text_from(hook: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{hook} must return a string, not {value!r:.80}")
    return _plain(value)


def _plain(text: str) -> str:
    """Without its subclass, such as an enum's or NumPy's."""
    return str.__str__(text)
