"""The program that an environment process runs: one request in, one reply out."""

import contextlib
import hashlib
import operator
import pickle
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from opd_jax.child_process import run_child
from opd_jax.environments import classes, code_outline
from opd_jax.environments.episode import Episode, GlobalGenerators
from opd_jax.environments.protocol import Description, Environment, Turn
from opd_jax.errors import UserError, first_line


class Host:
    """An instance for each running episode. Building one can be slow, so they are used again."""

    def __init__(self) -> None:
        self._idle: list[Environment] = []
        self._running: dict[int, Episode] = {}

    def load(self, recipe: bytes) -> None:
        environment, self._options, self._history = pickle.loads(recipe)
        self._class = classes.find_class(environment)
        classes.check_options(self._class, self._options)
        # Before any instance exists, while the module's caches are still empty.
        self._outline = code_outline.outline(self._class)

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
        self._running[number] = Episode(self._idle.pop(), seed, self._history)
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


def _close(environment: Environment) -> None:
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
    if frames and frames[0].filename.startswith("<"):  # A class that was sent by value has no file.
        place = f" (in {frames[0].name})"
    message = f": {first_line(error)}" if str(error).strip() else ""
    return f"The environment raised {type(error).__name__}{message}{place}."


if __name__ == "__main__":
    run_child(serve)
