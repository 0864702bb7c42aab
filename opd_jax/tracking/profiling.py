"""How well a step uses the hardware: a profiler's trace, and shares of the chips' peak rates."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from opd_jax.config import schema
from opd_jax.planning import chips, roofline
from opd_jax.planning.footprint import Job

_log = logging.getLogger(__name__)


class Profiler:
    """Traces `profile.steps` steps. It leaves out the first after a start, if the run has more."""

    def __init__(self, settings: schema.Settings, workdir: Path, first_step: int) -> None:
        self._workdir, self._is_tracing = workdir, False
        start = min(first_step + 1, max(first_step, settings.steps + 1 - settings.profile.steps))
        self._steps = range(start, start + settings.profile.steps)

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


def utilisation(
    settings: schema.Settings,
    job: Job,
    device_kind: str,
    prompts_P: np.ndarray,
    responses_PG: np.ndarray,
    seconds: float,
) -> dict[str, float]:
    """For prompts and responses of these lengths. Empty on a chip whose rates are not known."""
    if device_kind not in chips.KNOWN:
        return {}
    work = roofline.of_step(settings, job, prompts_P, responses_PG)
    return roofline.utilisation(work, chips.KNOWN[device_kind], seconds)
