"""The run's teachers, each loaded once however many tasks name it."""

from collections.abc import Sequence

import jax

from opd_jax.models import importing, weights
from opd_jax.models.decoder import Decoder
from opd_jax.training.preparation import Setup


class Teachers:
    """With `mesh.offload_teachers`, all wait in host memory, and the devices hold one at a time."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        distinct = {setup.teacher_place: setup for setup in setups}
        offloads = setups[0].settings.mesh.offload_teachers and len(distinct) > 1
        self._on_devices: dict[str, Decoder] = {}
        self._on_hosts: dict[str, Decoder] = {}
        for place, setup in distinct.items():
            teacher = setup.pair.teacher
            self._on_devices[place] = model = importing.load(
                teacher.source, teacher.architecture, setup.mesh, setup.dtype, frozen=True
            )
            if offloads:
                self._on_hosts[place] = _copied(model, "pinned_host")
                _free(self._on_devices)

    def of(self, setup: Setup) -> Decoder:
        """With offloading, it deletes the teacher that it returned before, if that was another."""
        if (place := setup.teacher_place) not in self._on_devices:
            _free(self._on_devices)
            self._on_devices[place] = _copied(self._on_hosts[place], "device")
        return self._on_devices[place]

    def close(self) -> None:
        _free(self._on_devices)
        _free(self._on_hosts)


def _copied(model: Decoder, memory: str) -> Decoder:
    places = jax.tree.map(lambda weight: weight.sharding.with_memory_kind(memory), model)
    return jax.block_until_ready(jax.device_put(model, places, may_alias=False))


def _free(models: dict[str, Decoder]) -> None:
    weights.free(models)
    models.clear()
