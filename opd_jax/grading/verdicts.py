"""Judges each (answer, reference) pair once, however many responses and threads bring it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from opd_jax.grading.process import Verdict

Pair = tuple[str, str]

_CAPACITY = 50_000
# A timeout may be the fault of a busy machine, so it must not mark an answer wrong for good.
_RETRY_SECONDS = 300.0


class SharedVerdicts:
    def __init__(self) -> None:
        self._verdicts: OrderedDict[Pair, Future[Verdict]] = OrderedDict()
        self._retry_at: dict[Pair, float] = {}
        self._lock = threading.Lock()

    def get(self, pair: Pair, judge: Callable[[Pair], Verdict]) -> Verdict:
        mine: Future[Verdict] = Future()
        with self._lock:
            if pair in self._retry_at and self._retry_at[pair] <= time.monotonic():
                self._forget(pair)
            shared = self._verdicts.setdefault(pair, mine)
            self._verdicts.move_to_end(pair)
            if len(self._verdicts) > _CAPACITY:
                self._forget(next(iter(self._verdicts)))
        if shared is mine:
            try:
                mine.set_result(judge(pair))
            except Exception as error:
                mine.set_exception(error)
            if mine.exception() or not isinstance(mine.result(), bool):
                with self._lock:
                    self._retry_at[pair] = time.monotonic() + _RETRY_SECONDS
        return shared.result()

    def _forget(self, pair: Pair) -> None:
        self._verdicts.pop(pair, None)
        self._retry_at.pop(pair, None)
