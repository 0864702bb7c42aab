"""Hosts exchange small values through the coordinator, and so never wait for a device."""

import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from opd_jax.hosts import job as jobs

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_POLL_MILLISECONDS = 500


class Channel:
    """This is a sequence of exchanges, in which every host takes part in the same order.

    Threads that exchange at the same time need a channel each.
    """

    def __init__(self, name: str) -> None:
        self._name, self._job = name, jobs.current()
        self.hosts = self._job.count

    @classmethod
    def new(cls, name: str) -> "Channel":
        """Makes one that no other object has. Every host must make its own in the same order."""
        made = jobs.current().rounds
        made[f"{name}#"] += 1
        return cls(f"{name}#{made[f'{name}#']}")

    def all_gather(self, value: Any) -> list[Any]:
        """Returns each host's value. All pass through JSON, so tuples return as lists."""
        job, text = self._job, json.dumps(value).encode()
        if job.count == 1:
            return [json.loads(text)]
        job.check()
        number = job.rounds[self._name]
        job.rounds[self._name] += 1
        folder = f"{job.folder}/channels/{self._name}"
        if job.index:
            self._put(f"{folder}/{number}/{job.index}", text)
            return json.loads(self._get(f"{folder}/{number}/all"))
        # Collected by one host, so that the requests grow with the hosts and not their square.
        texts = [text, *(self._get(f"{folder}/{number}/{host}") for host in range(1, job.count))]
        if number:  # Every host has read the last round, or it would not be in this one.
            job.store.key_value_delete(f"{folder}/{number - 1}")
        everything = b"[" + b",".join(texts) + b"]"
        self._put(f"{folder}/{number}/all", everything)
        return json.loads(everything)

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """Returns this host's part. `interleave` puts the parts' results back in order."""
        return items[self._job.index :: self._job.count]

    def _put(self, key: str, text: bytes) -> None:
        self._job.store.key_value_set_bytes(key, zlib.compress(text, 1))

    def _get(self, key: str) -> bytes:
        while True:
            try:
                packed = self._job.store.blocking_key_value_get_bytes(key, _POLL_MILLISECONDS)
                return zlib.decompress(packed)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            self._job.check()


def all_gather(value: Any) -> list[Any]:
    """Calls `Channel.all_gather` on the training loop's own channel."""
    return Channel("loop").all_gather(value)


def barrier() -> None:
    all_gather(None)


def share(items: Sequence[Value]) -> Sequence[Value]:
    return Channel("loop").share(items)


def interleave(shares: Sequence[Sequence[Value]]) -> list[Value]:
    total, hosts = sum(map(len, shares)), len(shares)
    return [shares[place % hosts][place // hosts] for place in range(total)]


def from_first(function: Callable[..., Value], *arguments: Any) -> Value:
    """Host 0 calls `function`, whose result may differ by host, and every host gets that."""
    if jobs.count() == 1:
        return function(*arguments)
    return all_gather(None if jobs.index() else function(*arguments))[0]


def first_only(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Makes `function` do nothing on other hosts. They do not wait for it."""

    @functools.wraps(function)
    def on_first(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        if not jobs.index():
            function(*arguments, **options)

    return on_first
