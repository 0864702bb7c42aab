"""This keeps a staged workdir: which stages have begun or ended, and where their outputs are.

The ledger is the workdir's config.json. The last student becomes the workdir's `export/`. On a disk
the two exports are hard links to the same files. A bucket has no links, so there the files move,
and move back if the run goes on.
"""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

from opd_jax import hosts, keeping, storage
from opd_jax.config import schema, validation
from opd_jax.config.schema import plain
from opd_jax.config.stages import Stage
from opd_jax.errors import UserError
from opd_jax.models.exporting import CONFIG
from opd_jax.workdir import exports, lock, migrations, record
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
        """Lists the stages that have begun on this one's output."""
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

    def place(self, stage: Stage) -> Path:
        """Returns where the stage puts its output."""
        name = "export" if stage.command == "train" else "responses.jsonl"
        return self.folder(stage.name) / name

    def output(self, stage: Stage) -> Path | None:
        """Returns the output that the stage has made, wherever it is now."""
        places = [self.place(stage)] + [self.workdir / "export"] * (stage.name == self.exported)
        are_whole = hosts.from_first(lambda: [_mark(path).exists() for path in places])
        return next(itertools.compress(places, are_whole), None)

    def finished_output(self, name: str) -> str:
        """Returns the path of a finished stage's output, or else an empty string."""
        return str((name in self.finished and self.output(self.begun[name])) or "")

    def wait_for_output(self, stage: Stage) -> None:
        """Waits until this host sees what host 0 has written."""
        if hosts.index():
            lock.wait_until_visible(_mark(self.place(stage)))

    def publish(self, name: str) -> Path:
        """Makes the stage's export the workdir's. What users have added to that folder stays."""
        source, target = self.folder(name) / "export", self.workdir / "export"
        if self.exported == name and hosts.from_first(_mark(target).exists):
            return target
        self.take_back()
        files, stale = hosts.from_first(storage.files_in, source), self.exported_files
        # Listed first, so that a crash leaves no file that nobody knows of.
        self.exported, self.exported_files = "", sorted({*files, *stale})
        self.write()
        rivals = {*stale, *exports.weight_files(target)} - {keeping.LISTING}
        keeping.install(source, target, mark=CONFIG, rivals=rivals, by=_share)
        self.exported, self.exported_files = name, files
        self.write()
        storage.free_copies(source / file for file in (CONFIG, *files))
        return target

    def take_back(self) -> None:
        """Gives the published export back to its stage, if the stage has none."""
        if not self.exported or hosts.index():
            return
        source, target = self.workdir / "export", self.folder(self.exported) / "export"
        if _mark(source).exists() and not _mark(target).exists():
            for name in sorted(self.exported_files, key=lambda name: name == CONFIG):
                if (source / name).exists():
                    _share(source / name, target / name)

    def _is_empty(self, name: str) -> bool:
        if name == self.exported and has_content(self.workdir / "export"):
            return False
        preamble = (".", "config.json", "events.", "student_files")
        paths = self.folder(name).glob("*")
        return not any(has_content(path) for path in paths if not path.name.startswith(preamble))


def folder_of(workdir: Path, name: str) -> Path:
    return workdir / "stages" / name


def _mark(output: Path) -> Path:
    """Returns the file that exists only if the output is whole."""
    return output / CONFIG if output.name == "export" else output


def _share(source: Path, target: Path) -> None:
    # An edit to a small file, such as the chat template, must stay in its own folder.
    (storage.link_or_copy if source.suffix == ".safetensors" else storage.copy)(source, target)


def read(workdir: Path) -> Ledger | None:
    """Returns None unless the workdir is a staged run's."""
    saved = hosts.from_first(_look, workdir)
    if "stages" not in saved:
        return None
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{workdir} was written by a newer opd_jax. Upgrade to open it.")
        begun = {
            name: Stage(
                name, entry["command"], plain(_settings(migrations.config(entry["config"])))
            )
            for name, entry in saved["stages"]["begun"].items()
        }
        return Ledger(workdir, **saved["stages"] | {"begun": begun})
    except (KeyError, TypeError, AttributeError) as error:
        path = workdir / "config.json"
        raise UserError(f"{path} is damaged, or is not from opd_jax. {ELSEWHERE}") from error


def last_run(workdir: Path) -> Path:
    """Returns the folder of a staged run's last training stage, or a plain workdir itself."""
    return ledger.folder(ledger.last_trained) if (ledger := read(workdir)) else workdir


def open_for_stages(workdir: Path) -> Ledger:
    """Returns the workdir's ledger, or a new one if the workdir holds no results."""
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
