"""With `mix_tasks`, a step holds rows of every task, and its updates sum over all of them.

A task's rows meet only its own teacher and objective. The student samples for several tasks in one
token loop wherever they sample alike, since a pass costs about the same for few rows as for many.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax import compiling
from opd_jax.compiling import Program
from opd_jax.sources.base import Collected, Learner, Models, Sampler, Source
from opd_jax.sources.on_policy import OnPolicy
from opd_jax.step import learn
from opd_jax.step.learn import StepOutputs
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, DecodeCounts, Sampled


class Ingredient(NamedTuple):
    """This is one task of a mixture."""

    # As it would be in a step of its own.
    whole: Source
    prompts: int
    # Its factor in the loss.
    share: float
    # On the host.
    tables: TokenTables

    @property
    def source(self) -> Source:
        sampling = dataclasses.replace(self.whole.sampling, prompts=self.prompts)
        spec = dataclasses.replace(self.whole.spec, share=self.share)
        return dataclasses.replace(self.whole, sampling=sampling, spec=spec)

    def drawn(self, draw: Callable[[range], Sequence[Any]], step: int) -> Sequence[Any]:
        return draw(range((step - 1) * self.prompts, step * self.prompts))

    def samples_like(self, other: "Ingredient") -> bool:
        def how(own: Ingredient) -> Any:
            # The layout is left out, since it changes no response.
            sampling = dataclasses.replace(own.whole.sampling, slots=0, cache_share=0, tensor=0)
            read = own.tables.is_token_V, own.tables.is_stop_V, own.tables.merged_stops_E
            leaves, structure = jax.tree.flatten(read)
            tables = structure, [np.asarray(leaf).tobytes() for leaf in leaves]
            return sampling, own.whole.spec.student_temperature, tables

        are_own = isinstance(self.whole, OnPolicy) and isinstance(other.whole, OnPolicy)
        return are_own and how(self) == how(other)


class Mixture:
    """Its methods take one `Learner` and one `Models` for each ingredient."""

    def __init__(self, ingredients: Sequence[Ingredient]) -> None:
        self._ingredients, self.sources = ingredients, [own.source for own in ingredients]
        # By the first of them, the ingredients that share a token loop.
        self._pools: dict[int, list[int]] = {}
        for index, own in enumerate(ingredients):
            first = next((n for n in self._pools if own.samples_like(ingredients[n])), index)
            self._pools.setdefault(first, []).append(index)

    def programs(self, learners: Sequence[Learner]) -> list[Program]:
        """Lists the programs of a step, at their largest."""
        found = [
            sampler.program(learners[first])
            for first, pool in self._pools.items()
            for sampler in ([self._sampler(pool)] if pool[1:] else self.sources[first].samplers())
        ]
        batches = [source.empty_batch(*source.largest_shape()) for source in self.sources]
        return [*found, self._learning(learners, batches)]

    def step(
        self,
        learners: Sequence[Learner],
        models: Sequence[Models],
        draws: Sequence[Callable[[range], Sequence[Any]]],
    ) -> tuple[TrainState, list[Collected], list[StepOutputs]]:
        """Each of `draws` gives a stretch of what its task's own steps would draw."""
        step = learners[0].step
        drawn = [own.drawn(draw, step) for own, draw in zip(self._ingredients, draws, strict=True)]
        by_index: dict[int, Collected] = {}
        for first, pool in self._pools.items():
            # Without streams of their own, the pools' first prompts would share their randomness.
            own = [
                m._replace(student=m.student.substream(first), teacher=m.teacher.substream(first))
                for m in models
            ]
            if pool[1:]:
                by_index |= self._collect_together(pool, own, drawn)
            else:
                by_index[first] = self.sources[first].collect(own[first], drawn[first])
        collected = [by_index[index] for index in range(len(self.sources))]
        state, outputs = self._learning(learners, [own.batch for own in collected]).start()
        return state, collected, compiling.to_host(outputs)

    def _sampler(self, pool: Sequence[int]) -> Sampler:
        """It has the smallest of the tasks' layouts, each of which was chosen for a whole step."""
        sources = [self.sources[index] for index in pool]
        sampling = min(
            (source.sampling for source in sources),
            key=lambda own: (own.slots or np.inf, own.cache_share or 1),
        )
        prompts = sum(source.sampling.prompts for source in sources)
        width = max(source.widths[0] for source in sources)
        return Sampler("student", dataclasses.replace(sampling, prompts=prompts), width)

    def _collect_together(
        self, pool: Sequence[int], models: Sequence[Models], drawn: Sequence[Sequence[Any]]
    ) -> dict[int, Collected]:
        """The token loop's counts go to the first task."""
        _, sampling, width = self._sampler(pool)
        prompts = [example.student_ids for index in pool for example in drawn[index]]
        (rows, decoded), found = models[pool[0]].student(prompts, sampling, width), {}
        for index in pool:
            source = self.sources[index]
            assert isinstance(source, OnPolicy)
            own, rows = (
                jax.tree.map(operator.itemgetter(part), rows)
                for part in (slice(source.sampling.rows), slice(source.sampling.rows, None))
            )
            own = own._replace(prompt_R=own.prompt_R - own.prompt_R[0])
            found[index] = source.reviewed(models[index], drawn[index], Sampled(own, decoded))
            decoded = DecodeCounts()
        return found

    def _learning(self, learners: Sequence[Learner], batches: Sequence[Batch]) -> Program:
        first, specs = learners[0], learn.Specs(tuple(source.spec for source in self.sources))
        parts = [
            learn.Part(learner.frozen, learner.tables, batch)
            for learner, batch in zip(learners, batches, strict=True)
        ]
        arguments = first.state, parts, np.float32(first.rate)
        return Program(
            learn.learn_from_all,
            specs,
            first.mesh,
            arguments,
            updates_state=True,
            check=first.check,
        )
