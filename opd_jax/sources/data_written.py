"""The responses are the data's own, as in supervised fine-tuning."""

import functools
import logging
from collections.abc import Sequence

from opd_jax.data.examples import Example
from opd_jax.models.pair import Pair
from opd_jax.sources.base import Collected, Models, Sampler, Source
from opd_jax.types import DecodeCounts, Rows

_log = logging.getLogger(__name__)


class DataWritten(Source):
    writer, description = "data", "the data's responses"

    def samplers(self) -> list[Sampler]:
        return []

    def collect(self, models: Models, drawn: Sequence[Example]) -> Collected:
        rows = rows_of(drawn, models.pair, self.sampling.max_new_tokens)
        if rows.truncated_R.any():
            self._warned_of_cuts  # noqa: B018
        return self.collected(drawn, rows, DecodeCounts())

    @functools.cached_property
    def _warned_of_cuts(self) -> None:
        _log.warning(
            "Some of the data's responses are longer than rollout.max_new_tokens = %d. They "
            "are cut there, with no stop token, and counted in rollout/truncated.",
            self.sampling.max_new_tokens,
        )


def rows_of(examples: Sequence[Example], pair: Pair, cap: int) -> Rows:
    responses = pair.student.chat.encode_turns([e.response for e in examples], pair.stop_ids)
    return Rows.of(responses, 1, cap, pair.stop_ids)
