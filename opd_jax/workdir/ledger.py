"""A staged workdir's config.json: which stages have begun, with what settings, and which ended."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from opd_jax import hosts, keeping, storage
from opd_jax.config import schema, validation
from opd_jax.config.stages import Stage, plain
from opd_jax.errors import UserError
from opd_jax.workdir import record
from opd_jax.workdir.migrations import FORMAT_VERSION
from opd_jax.workdir.paths import ELSEWHERE, has_content


@dataclasses.dataclass
class Ledger:
    workdir: Path
    # The config's stages, as of the last `train`, and the one whose student is the result.
    order: list[str] = dataclasses.field(default_factory=list)
    last_trained: str = ""
    # As they were when they began. A stage that has left the config stays here.
    begun: dict[str, Stage] = dataclasses.field(default_factory=dict)
    # For each stage that has ended, what its result is rebuilt from.
    finished: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The stage whose latest export is whole in the workdir's `export/`, and the files put there.
    exported: str = ""
    exported_files: list[str] = dataclasses.field(default_factory=list)
    # By training stage, what it evaluates on. No stage that has finished trained on any of it.
    reserved: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def folder(self, name: str) -> Path:
        return folder_of(self.workdir, name)

    def takers(self, name: str) -> list[str]:
        """The stages that have begun on this one's output."""
        return [other for other, stage in self.begun.items() if name in stage.references().values()]

    def write(self) -> None:
        fields = {key: value for key, value in vars(self).items() if key != "workdir"}
        fields["begun"] = {
            name: {"command": stage.command, "config": _settings(stage.values).as_plain_data()}
            for name, stage in self.begun.items()
        }
        content = {"format_version": FORMAT_VERSION, "stages": storage.strict(fields)}
        text = json.dumps(record.without_secrets(content), indent=2)
        keeping.write(self.workdir / "config.json", text + "\n")

    def forget_the_removed(self) -> None:
        """A stage of which nothing is left, and on which nothing rests, is free to start again."""
        empty = hosts.from_first(lambda: [name for name in self.begun if self._is_empty(name)])
        while free := [name for name in empty if name in self.begun and not self.takers(name)]:
            for name in free:
                del self.begun[name]
                self.finished.pop(name, None)
        if self.exported not in self.begun:
            self.exported = ""

    def _is_empty(self, name: str) -> bool:
        if name == self.exported and has_content(self.workdir / "export"):
            return False
        preamble = (".", "config.json", "events.", "student_files")
        paths = self.folder(name).glob("*")
        return not any(has_content(path) for path in paths if not path.name.startswith(preamble))


def folder_of(workdir: Path, name: str) -> Path:
    return workdir / "stages" / name


def read(workdir: Path) -> Ledger | None:
    """None unless the workdir is a staged run's."""
    saved = hosts.from_first(_look, workdir)
    if "stages" not in saved:
        return None
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{workdir} was written by a newer opd_jax. Upgrade to open it.")
        begun = {
            name: Stage(name, entry["command"], plain(_settings(entry["config"])))
            for name, entry in saved["stages"]["begun"].items()
        }
        return Ledger(workdir, **saved["stages"] | {"begun": begun})
    except (KeyError, TypeError, AttributeError) as error:
        path = workdir / "config.json"
        raise UserError(f"{path} is damaged, or is not from opd_jax. {ELSEWHERE}") from error


def open_for_stages(workdir: Path) -> Ledger:
    """The workdir's ledger, or a new one if the workdir holds no results."""
    if ledger := read(workdir):
        return ledger
    if record.read(workdir):
        raise UserError(
            f"{workdir} holds a run without stages, and this config has some. {ELSEWHERE} "
            f"Its first stage can start from {workdir / 'export'}."
        )
    if hosts.from_first(has_content, workdir / "stages"):
        raise UserError(f"{workdir} holds stages but no config.json that lists them. {ELSEWHERE}")
    return Ledger(workdir)


def _look(workdir: Path) -> dict[str, Any]:
    with storage.explaining_access(workdir):
        try:
            return {**json.loads((workdir / "config.json").read_bytes())}
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            return {}
        except (ValueError, TypeError):  # `record.read` explains it.
            return {}


def _settings(values: dict[str, Any]) -> schema.Settings:
    return validation.checked("", values, schema.Settings)
