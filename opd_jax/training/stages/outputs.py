"""Where each stage's output is, and how the last student becomes the workdir's `export/`.

On a disk the two exports are hard links to the same files. A bucket has no links, so there the
files move, and move back if the run goes on. As in any export, config.json marks a whole one.
"""

import contextlib
import os
import time
from pathlib import Path

from opd_jax import hosts, keeping, storage
from opd_jax.config.stages import Stage
from opd_jax.workdir import exports
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir.ledger import Ledger, folder_of

_MARK = "config.json"


def place(workdir: Path, stage: Stage) -> Path:
    name = "export" if stage.command == "train" else "responses.jsonl"
    return folder_of(workdir, stage.name) / name


def find(ledger: Ledger, stage: Stage) -> Path | None:
    """The output that the stage has made, wherever it is now."""
    places = [place(ledger.workdir, stage)]
    places += [ledger.workdir / "export"] * (stage.name == ledger.exported)
    are_whole = hosts.from_first(lambda: [_is_whole(path) for path in places])
    return next((path for path, is_whole in zip(places, are_whole, strict=True) if is_whole), None)


def wait_until_visible(path: Path) -> None:
    """Host 0 has written it, and a network file system may be late to show that."""
    deadline = time.monotonic() + workdirs.SHARING_SECONDS
    while hosts.index() and not _is_whole(path) and time.monotonic() < deadline:
        time.sleep(0.2)


def publish(ledger: Ledger, name: str) -> Path:
    """Makes the stage's export the workdir's. What users have added to that folder stays."""
    source, target = ledger.folder(name) / "export", ledger.workdir / "export"
    if ledger.exported == name and hosts.from_first(_is_whole, target):
        return target
    take_back(ledger)
    files, stale = hosts.from_first(storage.files_in, source), ledger.exported_files
    # Listed first, so that a crash leaves no file that nobody knows of.
    ledger.exported, ledger.exported_files = "", sorted({*files, *stale})
    ledger.write()
    rivals = {*stale, *exports.weight_files(target)} - {keeping.LISTING}
    keeping.install(source, target, mark=_MARK, rivals=rivals, by=_link_or_copy)
    ledger.exported, ledger.exported_files = name, files
    ledger.write()
    if storage.is_remote(source):
        for file in (_MARK, *files):
            storage.remove(source / file)
    return target


def take_back(ledger: Ledger) -> None:
    """Gives the published export back to its stage, if the stage has none."""
    if not ledger.exported or hosts.index():
        return
    source, target = ledger.workdir / "export", ledger.folder(ledger.exported) / "export"
    if _is_whole(source) and not _is_whole(target):
        for name in sorted(ledger.exported_files, key=lambda name: name == _MARK):
            if (source / name).exists():
                _link_or_copy(source / name, target / name)


def _is_whole(output: Path) -> bool:
    return (output / _MARK if output.name == "export" else output).exists()


def _link_or_copy(source: Path, target: Path) -> None:
    # An edit to a small file, such as the chat template, must stay in its own folder.
    if source.suffix == ".safetensors" and not storage.is_remote(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # Not every file system has links.
            return os.link(source, target)
    storage.copy(source, target)
