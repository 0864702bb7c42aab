"""All sampling that the host asks for goes through a generator: training's and every command's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models.decoder import Decoder
from opd_jax.ops.backends import Backend
from opd_jax.sampling import sampler
from opd_jax.sampling.sampler import Request, SampleSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import DecodeCounts, Prompts, Sampled

# A narrower shape than this saves less than it costs to compile.
_NARROWEST = 256

# These follow the step in a stream, where otherwise a prompt's or a turn's number does. At step 0,
# the held-out prompts count from 0 too.
TRAINING_TEACHER_STREAM = 2**31 - 1
# These are for step 0.
BENCHMARK_STREAM, WRITING_STREAM, DOCTOR_STUDENT_STREAM, DOCTOR_TEACHER_STREAM = range(
    2**31 - 1, 2**31 - 5, -1
)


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
        if not self.admits_broken and np.isnan(rows.logprobs_RT).any():
            raise not_finite(self.name)
        prompt_R = np.arange(count, dtype=np.int32) // sampling.group_size
        return Sampled(
            rows._replace(prompt_R=prompt_R), functools.reduce(DecodeCounts.plus, counts)
        )

    def substream(self, number: int) -> "Generator":
        return dataclasses.replace(self, stream=(*self.stream, number))

    def spec(self, sampling: schema.Sampling) -> SampleSpec:
        temperature = self.logprob_temperature or sampling.loss_temperature
        return SampleSpec(self.backend, sampling, temperature, self.int8_cache)

    def request(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: schema.Sampling,
        width: int,
        numbers: Sequence[int],
        distinct: int = 0,
    ) -> Request:
        """Returns one wave's request. The places that no prompt fills do not decode."""
        spare = sampling.prompts - len(prompts)
        stream_J: Any = np.array(self.stream, np.int32)
        numbers_P: Any = np.array([*numbers, *[-1] * spare], np.int32)
        places = {prompt: n for n, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        if not 0 < len(places) <= distinct:
            return Request(Prompts.of(prompts, width, sampling.prompts), stream_J, numbers_P)
        copies_P: Any = np.array([places[tuple(p)] for p in prompts] + [0] * spare, np.int32)
        return Request(Prompts.of([*places], width, distinct), stream_J, numbers_P, copies_P)

    def program(self, sampling: schema.Sampling, request: Request) -> Program:
        # Without the tables that only the loss reads, so that another mask compiles nothing.
        tables = self.tables._replace(matcher=None, first_only_ids=None, translation=None)
        return Program(
            sampler.sample, self.spec(sampling), self.mesh, (self.model, tables, request)
        )
