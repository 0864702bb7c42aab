"""The watch says each alarm once, keeps them in alarms.jsonl, and knows if one stops the run."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax import hosts, keeping, storage
from opd_jax.config import overrides, schema
from opd_jax.diagnostics import alarms
from opd_jax.diagnostics.alarms import Alarm
from opd_jax.diagnostics.symptoms import Row
from opd_jax.errors import Alarmed
from opd_jax.workdir import ledger

_log = logging.getLogger(__name__)


class Watch:
    """Opening it forgets the alarms after `resumed_step`, since those steps run again."""

    def __init__(self, workdir: Path, settings: schema.Settings, resumed_step: int) -> None:
        self._path, self._settings = workdir / "alarms.jsonl", settings
        self._key_prefix = _key_prefix(workdir)
        self._raised = [Alarm(**row) for row in hosts.from_first(self._rewind, resumed_step)]

    def _rewind(self, step: int) -> list[dict[str, Any]]:
        rows = [row for row in storage.read_json_lines(self._path) if row["step"] <= step]
        if self._path.exists():
            why = f"the run goes on from step {step}"
            keeping.write(self._path, storage.json_lines(rows), loses=why)
        return rows

    @hosts.first_only
    def look(self, history: Sequence[Row], task: str) -> None:
        """Call it when a step of `task` has been logged."""
        raised = [alarm.kind for alarm in self._raised if alarm.task == task]
        for found in alarms.at_last_step(history, self._settings, task, raised):
            fix = {self._key_prefix + key: value for key, value in found.fix.items()}
            alarm = dataclasses.replace(found, fix=fix)
            self._raised.append(alarm)
            storage.append(self._path, storage.json_lines([dataclasses.asdict(alarm)]))
            _log.warning("%s", _in_words(alarm))

    def stop_after(self, step: int) -> Alarmed | None:
        """Returns what to raise on every host, once `step` has been looked at.

        It holds on a resume too, or a restart just after the checkpoint would slip past it.
        """
        message = hosts.from_first(self._reason_to_stop, step)
        return Alarmed(message) if message else None

    def _reason_to_stop(self, step: int) -> str:
        own = self._settings.alarms
        causes = [a for a in self._raised if a.step == step and a.kind not in own.ignore]
        if not (own.enabled and own.stop and causes):
            return ""
        ignored = ",".join([*own.ignore, *(alarm.kind for alarm in causes)])
        return "\n".join(
            [
                f"alarms.stop ended the run after step {step}, which has a checkpoint.",
                *map(_in_words, causes),
                f"To go on as it is, add --config.alarms.ignore={ignored} to the same command. "
                "`opd export` writes the student as it stands.",
            ]
        )


def _key_prefix(workdir: Path) -> str:
    """A shared key would change the other stages, and miss this one if it sets its own."""
    whole, name = workdir.parent.parent, workdir.name
    stages = ledger.read(whole) if workdir == ledger.folder_of(whole, name) else None
    return f"stages.{name}." if stages and name in stages.begun else ""


def _in_words(alarm: Alarm) -> str:
    place = f" of the task {alarm.task}" if alarm.task else ""
    lines = [f"Alarm {alarm.kind}{place} at step {alarm.step}. {alarm.message}"]
    lines.append(f"Likely cause: {alarm.cause}")
    if flags := overrides.as_flags(alarm.fix):
        lines.append(f"Fix: {flags} (a changed setting needs a new --workdir)")
    return "\n  ".join(lines)
