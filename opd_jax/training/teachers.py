"""The run's teachers, each loaded once however many tasks name it."""

from collections.abc import Sequence

import jax

from opd_jax.models import importing, weights
from opd_jax.models.decoder import Decoder
from opd_jax.setup.task import Setup
from opd_jax.step import roles


class Teachers:
    """With `mesh.offload_teachers`, all wait in host memory, and the devices hold one at a time."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        distinct = {s.teacher_place: s for s in setups if roles.holds_teacher(s.settings)}
        offloads = setups[0].settings.mesh.offload_teachers and len(distinct) > 1
        self._on_devices: dict[str, Decoder] = {}
        self._on_hosts: dict[str, Decoder] = {}
        for place, setup in distinct.items():
            teacher = setup.pair.teacher
            self._on_devices[place] = model = importing.load(
                teacher.source,
                teacher.architecture,
                setup.mesh,
                setup.dtype,
                frozen=True,
                int8=setup.settings.precision.int8_teacher,
            )
            if offloads:
                self._on_hosts[place] = _copied(model, "pinned_host")
                _free(self._on_devices)
        self._anchor = None
        if any(roles.holds_anchor(setup.settings) for setup in setups):
            first, student = setups[0], setups[0].pair.student
            self._anchor = importing.load(
                student.source, student.architecture, first.mesh, first.dtype, frozen=True
            )

    def of(self, setup: Setup) -> roles.Frozen:
        """What a step of this task reads beside the state."""
        teacher = self._teacher(setup) if roles.holds_teacher(setup.settings) else None
        if self._anchor is None or not roles.holds_anchor(setup.settings):
            return teacher
        return roles.Anchored(teacher, self._anchor)

    def _teacher(self, setup: Setup) -> Decoder:
        """With offloading, it deletes the teacher that it returned before, if that was another."""
        if (place := setup.teacher_place) not in self._on_devices:
            _free(self._on_devices)
            self._on_devices[place] = _copied(self._on_hosts[place], "device")
        return self._on_devices[place]

    def close(self) -> None:
        _free(self._on_devices)
        _free(self._on_hosts)
        weights.free(self._anchor)


def _copied(model: Decoder, memory: str) -> Decoder:
    places = jax.tree.map(lambda weight: weight.sharding.with_memory_kind(memory), model)
    return jax.block_until_ready(jax.device_put(model, places, may_alias=False))


def _free(models: dict[str, Decoder]) -> None:
    weights.free(models)
    models.clear()
