"""Plays episodes inside an environment process: one request comes in, and one reply goes out."""

import collections
import contextlib
import hashlib
import operator
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from opd_jax.child_process import run_child
from opd_jax.environments import actions, classes, prompts
from opd_jax.environments.protocol import Description, Observation, Situation, TextEnvironment, Turn
from opd_jax.errors import UserError, first_line


class GlobalGenerators:
    """Keeps a state for `random` and `numpy.random`, which a worker's episodes would else share."""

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


class RunningEpisode:
    """Plays one episode. Turns hold only built-in types, so the parent imports no user's code."""

    def __init__(self, environment: TextEnvironment, seed: int, history: int) -> None:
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


class Host:
    """Keeps an instance for each running episode. Building one can be slow, so they are reused."""

    def __init__(self) -> None:
        self._idle: list[TextEnvironment] = []
        self._running: dict[int, RunningEpisode] = {}

    def load(self, recipe: bytes) -> None:
        environment, self._options, self._history = pickle.loads(recipe)
        self._class = classes.find_class(environment)
        classes.check_options(self._class, self._options)
        # Before any instance exists, while the module's caches are still empty.
        self._outline = classes.outline(self._class)

    def build(self) -> None:
        if not self._idle:
            with GlobalGenerators(0).in_use():
                self._idle.append(self._class(**self._options))

    def describe(self) -> Description:
        self.build()
        environment = self._idle[-1]
        # A user's class may well keep the games themselves under this name.
        games = getattr(environment, "games", None)
        if games is not None:
            games = len(games) if hasattr(games, "__len__") else operator.index(games)
            if games < 1:
                raise UserError(f"{self._class.__name__} has no games. Check environment.options.")
        kinds = tuple(map(str, getattr(environment, "kinds", ())))
        identity = self._outline, games, kinds, str(getattr(environment, "fingerprint", ""))
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        note = str(getattr(environment, "note", ""))
        return Description(self._class.__name__, games, kinds, digest, note)

    def reset(self, number: int, seed: int) -> Turn:
        self._running[number] = RunningEpisode(self._idle.pop(), seed, self._history)
        return self._advance(number, None)

    def step(self, number: int, response: str) -> Turn:
        return self._advance(number, response)

    def forget(self) -> None:
        self._idle += [episode.environment for episode in self._running.values()]
        self._running.clear()

    def close(self) -> None:
        self.forget()
        while self._idle:
            _close(self._idle.pop())

    def _advance(self, number: int, response: str | None) -> Turn:
        episode = self._running.pop(number)
        try:
            turn = episode.reset() if response is None else episode.step(response)
        except BaseException:
            _close(episode.environment)  # Its state is unknown, so it plays no other episode.
            raise
        if turn.done:
            self._idle.append(episode.environment)
        else:
            self._running[number] = episode
        return turn


def serve(connection: Connection) -> None:
    host = Host()
    while True:
        method, arguments = connection.recv()
        reply: tuple[object, str | None]
        try:
            reply = getattr(host, method)(*arguments), None
        except BaseException as error:  # Also sys.exit(), which would end the other episodes.
            reply = None, _explain(error)
        connection.send(reply)


def _close(environment: TextEnvironment) -> None:
    with contextlib.suppress(Exception):
        getattr(environment, "close", lambda: None)()


def _explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    ours = Path(__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != ours
        and not frame.filename.startswith("<frozen")
        and "importlib" not in Path(frame.filename).parts
    ]
    place = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    if frames and frames[0].filename.startswith("<"):  # A class typed at a prompt has no file.
        place = f" (in {frames[0].name})"
    message = f": {first_line(error)}" if str(error).strip() else ""
    return f"The environment raised {type(error).__name__}{message}{place}."


def _text_from(hook: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{hook} must return a string, not {value!r:.80}")
    return _plain(value)


def _plain(text: str) -> str:
    """Returns a string without its subclass, such as an enum's or NumPy's."""
    return str.__str__(text)


if __name__ == "__main__":
    run_child(serve)
