"""Where each stage's output is, and how the last student becomes the workdir's `export/`.

On a disk the two exports are hard links to the same files. A bucket has no links, so there the
files move, and move back if the run goes on. As in any export, config.json marks a whole one.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from opd_jax import hosts, storage
from opd_jax.config.stages import Stage
from opd_jax.training import workdir as workdirs
from opd_jax.training.stages.ledger import Ledger, folder_of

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
    files, stale = hosts.from_first(_files, source), ledger.exported_files
    # Listed first, so that a crash leaves no file that nobody knows of.
    ledger.exported, ledger.exported_files = "", sorted({*files, *stale})
    ledger.write()
    _remove(target, stale)
    are_links = hosts.from_first(_copy, source, target, files)
    ledger.exported, ledger.exported_files = name, files
    ledger.write()
    if not are_links:
        _remove(source, files)
    return target


def take_back(ledger: Ledger) -> None:
    """Gives the published export back to its stage, if the stage has none."""
    if not ledger.exported or hosts.index():
        return
    source, target = ledger.workdir / "export", ledger.folder(ledger.exported) / "export"
    if _is_whole(source) and not _is_whole(target):
        _copy(source, target, [name for name in ledger.exported_files if (source / name).exists()])


def _is_whole(output: Path) -> bool:
    return (output / _MARK if output.name == "export" else output).exists()


def _files(folder: Path) -> list[str]:
    names = []
    for path in sorted(folder.iterdir()):
        names += (
            [f"{path.name}/{inner}" for inner in _files(path)] if path.is_dir() else [path.name]
        )
    return names


def _remove(folder: Path, files: Sequence[str]) -> None:
    for name in (_MARK, *files):
        storage.remove(folder / name)
    for inner in {name.rpartition("/")[0] for name in files} - {""}:
        if not storage.is_remote(folder) and not hosts.index():
            with contextlib.suppress(OSError):  # A user's own file is in it.
                (folder / inner).rmdir()


def _copy(source: Path, target: Path, files: Sequence[str]) -> bool:
    """Returns whether that took no space."""
    in_order = sorted(files, key=lambda name: name == _MARK)
    are_links = [_copy_file(source / name, target / name) for name in in_order]
    return all(are_links)


def _copy_file(source: Path, target: Path) -> bool:
    if storage.is_remote(source):
        import fsspec

        fsspec.filesystem("gcs").cp_file(str(source), str(target))  # Within the servers.
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.draft")
    draft.unlink(missing_ok=True)
    is_link = True
    try:
        # An edit to a small file, such as the chat template, must stay in its own folder.
        (os.link if source.suffix == ".safetensors" else shutil.copyfile)(source, draft)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, draft)
        is_link = False
    target.unlink(missing_ok=True)  # A rename between two links to one file would do nothing.
    draft.rename(target)
    return is_link
