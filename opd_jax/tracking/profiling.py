"""A profiler's trace shows where a step's time goes."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from opd_jax.config import schema

_log = logging.getLogger(__name__)


class Profiler:
    """It traces `profile.steps` steps, but not the first after a start if the run has more."""

    def __init__(
        self, settings: schema.Profile, workdir: Path, first_step: int, last_step: int
    ) -> None:
        self._workdir, self._is_tracing = workdir, False
        start = min(first_step + 1, max(first_step, last_step + 1 - settings.steps))
        self._steps = range(start, start + settings.steps)

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number in self._steps and not self._is_tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            jax.profiler.start_trace(str(self._workdir), profiler_options=options)
            self._is_tracing = True
        with jax.profiler.StepTraceAnnotation("step", step_num=number):
            yield
        if number + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            _log.info("The profile is in %s", self._workdir / "plugins" / "profile")
