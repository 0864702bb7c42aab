"""All sampling that the host asks for goes through a generator: training's and every command's."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from opd_jax import compiling, hosts, sharding
from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import weights
from opd_jax.models.decoder import Decoder
from opd_jax.ops.backends import Backend
from opd_jax.sampling import sampler
from opd_jax.sampling.sampler import Request, SampleSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import DecodeCounts, Prompts, Rows, Sampled

# A narrower shape than this saves less than it costs to compile.
_NARROWEST = 256
# While a queue empties, finished responses wait for at most so many passes before they are yielded.
# Each return to the host costs a prefill.
_PATIENCE = 2048

# These follow the step in a stream, where otherwise a prompt's or a turn's number does. At step 0,
# the held-out prompts count from 0 too.
TRAINING_TEACHER_STREAM = 2**31 - 1
# These are for step 0.
BENCHMARK_STREAM, WRITING_STREAM, DOCTOR_STUDENT_STREAM, DOCTOR_TEACHER_STREAM = range(
    2**31 - 1, 2**31 - 5, -1
)


class Asked(NamedTuple):
    """This asks for one response."""

    prompt: tuple[int, ...]
    # What follows the generator's own stream. All the rows of a queue have equally many numbers.
    stream: tuple[int, ...]


# By the index of what was asked: the response's ids, and whether it is truncated.
Done = dict[int, tuple[list[int], bool]]


def fitted_width(longest: int, most: int) -> int:
    """Returns `most`, or a half or a quarter of it, so that all prompts take few shapes."""
    return next((n for n in (most // 4, most // 2) if n >= max(longest, _NARROWEST)), most)


def not_finite(name: str) -> UserError:
    return UserError(
        f"The {name}'s outputs are not finite. If it has been trained, it has diverged: go back to "
        "earlier weights, and lower optimizer.learning_rate. Otherwise try "
        "precision.compute=float32, and `opd selfcheck` to find a broken kernel."
    )


@dataclasses.dataclass(frozen=True)
class Generator:
    """This is one model on the devices, and one stream of randomness to sample from it with."""

    model: Decoder
    # In the model's own ids.
    tables: TokenTables
    backend: Backend
    mesh: Mesh
    # The seed, the step and any further numbers. Training counts from 1, and all else has step 0.
    stream: tuple[int, ...]
    # For messages.
    name: str = "model"
    # A token from logits that were not finite has an ordinary id, since the loop cannot raise, and
    # a log-probability of NaN. That is a `UserError`, unless the caller looks for it itself.
    admits_broken: bool = False
    # At which log-probabilities are recorded. 0 is the sampling temperature.
    logprob_temperature: float = 0.0
    int8_cache: bool = False

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: schema.Sampling,
        width: int,
        numbers: Sequence[int] | None = None,
        distinct: int = 0,
    ) -> Sampled:
        """Returns `sampling.group_size` rows for each prompt, on the host.

        It samples `sampling.prompts` prompts at a time, padded to `width`. A prompt's randomness
        follows from the stream and its entry in `numbers`, by default its index. If no more than
        `distinct` of a wave's prompts differ, each of those is prefilled only once.
        """
        numbers = range(len(prompts)) if numbers is None else numbers
        waves = [slice(n, n + sampling.prompts) for n in range(0, len(prompts), sampling.prompts)]
        requests = [self.request(prompts[w], sampling, width, numbers[w], distinct) for w in waves]
        parts, counts = zip(*(self.program(sampling, r).run() for r in requests), strict=True)
        count = len(prompts) * sampling.group_size
        rows = jax.tree.map(lambda *x_R: np.concatenate(x_R)[:count], *parts)
        self._check(rows.logprobs_RT)
        prompt_R = np.arange(count, dtype=np.int32) // sampling.group_size
        return Sampled(
            rows._replace(prompt_R=prompt_R), functools.reduce(DecodeCounts.plus, counts)
        )

    def substream(self, number: int) -> "Generator":
        return dataclasses.replace(self, stream=(*self.stream, number))

    def spec(self, sampling: schema.Sampling) -> SampleSpec:
        temperature = self.logprob_temperature or sampling.loss_temperature
        return SampleSpec(self.backend, sampling, temperature, self.int8_cache)

    def queue(
        self, asked: Sequence[Asked], sampling: schema.Sampling, width: int
    ) -> Iterator[tuple[Done, int]]:
        """Yields responses as they finish, with the passes since the last time.

        A slot whose response has ended takes the next row, so only the last of all is waited for.
        The devices get up to `sampling.prompts` prompts and `sampling.rows` rows at a time.
        """
        assert not self.int8_cache, "Each request's prompts would give the cache other scales."
        waiting, places, passes = collections.deque(range(len(asked))), dict[int, int](), 0
        slots = min(sampling.slots or sampling.rows, len(asked))
        sampling, count = (
            dataclasses.replace(sampling, slots=slots),
            min(slots + sampling.rows, len(asked)),
        )
        spec, sharded = self.spec(sampling), NamedSharding(self.mesh, jax.P(sharding.AXES))
        shapes = count, sampling.prompts, width, len(asked[0].stream)
        arguments: tuple[Any, ...] = self.model, self._request({}, *shapes)
        placed = sampler.Pool(sharding.replicated(self.mesh), sharded)  # type: ignore[arg-type]
        pool = Program(sampler.empty_pool, spec, self.mesh, arguments, places=placed).start()
        try:
            while waiting or places:
                hosts.stop_if_asked()
                new, prompts = dict[int, int](), set[Sequence[int]]()
                for place in (place for place in range(count) if place not in places):
                    if (
                        not waiting
                        or len(prompts := prompts | {asked[waiting[0]].prompt}) > sampling.prompts
                    ):
                        break
                    new[place] = waiting.popleft()
                request = self._request({place: asked[n] for place, n in new.items()}, *shapes)
                # Every shard has a slot, so with many shards the running rows can take all places.
                patience = np.int32(0 if waiting and new else _PATIENCE)
                arguments = pool, self.model, self._tables, request, patience
                pool, results = Program(
                    sampler.advance, spec, self.mesh, arguments, updates_state=True
                ).start()
                status_R, *fields, total = hosts.interruptible(compiling.to_host, results)
                rows, places = Rows(request.prompt_R, *fields), places | new
                waiting.extendleft(
                    places.pop(p) for p in [*places] if status_R[p] == sampler.WAITING
                )
                finished = [place for place in places if status_R[place] == sampler.FINISHED]
                self._check(rows.logprobs_RT[finished])
                responses = rows.responses()
                yield (
                    {places.pop(place): responses[place] for place in finished},
                    int(total) - passes,
                )
                passes = int(total)
        finally:
            weights.free(pool)

    def request(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: schema.Sampling,
        width: int,
        numbers: Sequence[int],
        distinct: int = 0,
    ) -> Request:
        """Returns one wave's request. The rows that no prompt fills do not decode."""
        size = sampling.group_size
        rows = [
            Asked(tuple(p), (n, sample))
            for p, n in zip(prompts, numbers, strict=True)
            for sample in range(size)
        ]
        if 0 < len({row.prompt for row in rows}) <= distinct:
            return self._request(dict(enumerate(rows)), sampling.rows, distinct, width)
        request = self._request(dict(enumerate(rows)), sampling.rows, sampling.prompts, width)
        # Every prompt keeps its own place, as a batch's teacher may see equal ones differently.
        prompt_R = np.where(
            request.prompt_R < 0, -1, np.arange(sampling.rows, dtype=np.int32) // size
        )
        return Request(Prompts.of(prompts, width, sampling.prompts), prompt_R, request.stream_RJ)  # type: ignore[arg-type]

    def _request(
        self, by_place: Mapping[int, Asked], count: int, prompts: int, width: int, depth: int = 2
    ) -> Request:
        """`depth` is the length of the rows' own streams."""
        numbers = {
            prompt: n for n, prompt in enumerate(dict.fromkeys(a.prompt for a in by_place.values()))
        }
        prompt_R: Any = np.full(count, -1, np.int32)
        stream_RJ: Any = np.zeros((count, len(self.stream) + depth), np.int32)
        for place, asked in by_place.items():
            prompt_R[place], stream_RJ[place] = numbers[asked.prompt], (*self.stream, *asked.stream)
        return Request(Prompts.of([*numbers], width, prompts), prompt_R, stream_RJ)

    def _check(self, logprobs_RT: Any) -> None:
        if not self.admits_broken and np.isnan(logprobs_RT).any():
            raise not_finite(self.name)

    @property
    def _tables(self) -> TokenTables:
        """These lack what only the loss reads, so that another mask compiles nothing."""
        return self.tables._replace(matcher=None, first_only_ids=None, translation=None)

    def program(self, sampling: schema.Sampling, request: Request) -> Program:
        return Program(
            sampler.sample, self.spec(sampling), self.mesh, (self.model, self._tables, request)
        )
