"""This keeps files whole through a crash, on a disk or in Cloud Storage. Only host 0 writes.

A `gs://` path is an `etils.epath.Path`, which reads like a `pathlib.Path`. The functions here cover
what differs: a bucket has no folders, no append and no rename, but each of its writes is atomic.
"""

import base64
import contextlib
import errno
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from opd_jax import hosts
from opd_jax.errors import UserError, first_line

_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_BLOCK = 2**24


def is_remote(path: str | Path) -> bool:
    return str(path).startswith("gs://")


def locate(path: str | Path) -> Path:
    if not is_remote(path):
        return Path(path).expanduser()
    import fsspec.config
    from etils import epath

    # Orbax and JAX's compile cache use epath too, which would reach buckets through TensorFlow. It
    # decides once, and may have done so before opd_jax was imported.
    os.environ["EPATH_USE_TF"] = "false"
    epath.gpath._is_tf_installed.cache_clear()
    options = fsspec.config.conf.setdefault("gcs", {})
    # A cached listing would hide what other hosts, and TensorStore, have written since.
    options["use_listings_cache"] = False
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        options.setdefault("token", "anon")  # The search for credentials asks a metadata server.
    return cast(Path, epath.Path(path))


def on_disk(path: Path) -> Path | None:
    """Returns the path for the system's own calls and for libraries that know no buckets."""
    return None if is_remote(path) else path


def absolute(path: Path) -> Path:
    """Returns the path from the root, with its links followed."""
    return path if is_remote(path) else path.resolve()


def is_folder(path: str | Path) -> bool:
    """Makes no request, since a bucket has no folders and any of its paths can serve as one."""
    return is_remote(path) or (path != "" and Path(path).is_dir())


def is_link(path: Path) -> bool:
    return not is_remote(path) and path.is_symlink()


def may_create(folder: Path) -> bool:
    """Returns False if this user cannot write there. A bucket tells only when it is written to."""
    with explaining_access(folder):
        nearest = next((path for path in (folder, *folder.parents) if path.exists()), folder)
    return is_remote(folder) or (nearest.is_dir() and os.access(nearest, os.W_OK))


def size(path: Path) -> int:
    return cast(Any, path.stat()).length if is_remote(path) else path.stat().st_size


def read_range(path: Path, start: int, stop: int) -> bytes:
    if is_remote(path):
        import fsspec

        return fsspec.filesystem("gcs").cat_file(str(path), start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def checksum(path: Path) -> str:
    """Returns the CRC-32C of all of a file's bytes, which a bucket knows without reading them."""
    if is_remote(path):
        import fsspec

        return base64.b64decode(fsspec.filesystem("gcs").info(str(path))["crc32c"]).hex()
    if (about := path.stat()).st_size < _BLOCK:
        return _read_checksum(path)
    return _remembered_checksum(path, about.st_ino, about.st_size, about.st_ctime_ns)


@functools.cache
def _remembered_checksum(path: Path, *state: int) -> str:
    return _read_checksum(path)


def _read_checksum(path: Path) -> str:
    import google_crc32c

    total = google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            total.update(block)
    return total.digest().hex()


def files_in(folder: Path) -> list[str]:
    """Names the files of a folder and of its own folders, relative to it."""
    names = []
    for path in sorted(folder.iterdir()):
        is_inner = path.is_dir()
        names += [f"{path.name}/{name}" for name in files_in(path)] if is_inner else [path.name]
    return names


def draft_of(path: Path) -> Path:
    """Returns where `path` is written until it is whole, under a name that no user would give."""
    return path.with_name(f".{path.name}.opd-draft")


@hosts.first_only
def write_whole(path: Path, text: str | bytes) -> None:
    """Leaves the old file or the new one, never a part of either."""
    content = text.encode() if isinstance(text, str) else text
    if is_remote(path):
        import fsspec

        # A file object that an exception closes would upload the part that it had.
        fsspec.filesystem("gcs").pipe_file(str(path), content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    _write_through(draft, "wb", content)
    draft.replace(path)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a place on a disk for a file too large for memory, which then becomes `path` whole."""
    if is_remote(path):
        import fsspec

        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, path.name))
            fsspec.filesystem("gcs").put_file(str(draft), str(path))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield (draft := draft_of(path))
        draft.replace(path)
    finally:
        draft_of(path).unlink(missing_ok=True)


@hosts.first_only
def write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    """Writes a safetensors file. A bucket's goes through memory, since the disk may be small."""
    import safetensors.numpy

    metadata = {"format": "pt"}
    if is_remote(path):
        write_whole(path, safetensors.numpy.save(tensors, metadata))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(tensors, path, metadata)


class Mirror:
    """This stands in for `folder` with a `local` one, for libraries that know only disks.

    On a disk the two are the same. A bucket's is temporary, and lasts as long as this object.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._copy = tempfile.TemporaryDirectory(prefix="opd_jax-") if is_remote(folder) else None
        self.local = Path(self._copy.name) if self._copy else folder

    def download(self, choose: Callable[[Path], Iterable[str]]) -> None:
        """Brings over the files that `choose` names in the folder."""
        with explaining_access(self.folder):
            for name in choose(self.folder) if self._copy else ():
                (self.local / name).parent.mkdir(exist_ok=True)
                (self.local / name).write_bytes((self.folder / name).read_bytes())

    def upload(self, flush: Callable[[], None]) -> None:
        """Calls `flush` first, if there is anything to upload."""
        if self._copy:
            flush()
            for path in self.local.iterdir():
                write_whole(self.folder / path.name, path.read_bytes())

    def close(self) -> None:
        if self._copy:
            self._copy.cleanup()


@hosts.first_only
def append(path: Path, text: str) -> None:
    if is_remote(path):
        write_whole(path, (path.read_bytes() if path.exists() else b"") + text.encode())
    else:
        _write_through(path, "ab", text.encode())


def _write_through(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        # A machine that loses power must not keep a checkpoint without the logs before it.
        os.fsync(file.fileno())


@hosts.first_only
def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if is_link(path) or not path.is_dir():
        path.unlink(missing_ok=True)
    elif is_remote(path):
        cast(Any, path).rmtree(missing_ok=True)
    else:
        shutil.rmtree(path)


@hosts.first_only
def copy(path: Path, target: Path) -> None:
    """Copies a file, within the disk or within a bucket's servers."""
    if is_remote(path):
        import fsspec

        fsspec.filesystem("gcs").cp_file(str(path), str(target))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, draft_of(target)).replace(target)


@hosts.first_only
def move(path: Path, target: Path) -> None:
    """Moves a file or a folder. In a bucket, nothing is removed until all of it has been copied."""
    if not is_remote(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
        return
    for name in files_in(path) if path.is_dir() else [""]:
        copy(path / name, target / name)
    remove(path)


def link_or_copy(path: Path, target: Path) -> None:
    """Makes a hard link where there are such, so that the two take the room of one."""
    if not is_remote(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # Not every file system has links.
            return os.link(path, target)
    copy(path, target)


def free_copies(paths: Iterable[Path]) -> None:
    """Removes, in order, the originals that `link_or_copy` had to store twice in a bucket."""
    for path in filter(is_remote, paths):
        remove(path)


@hosts.first_only
def remove_committed(folder: Path, mark: str, interim: Path) -> None:
    """Removes a folder so that no crash leaves a part of it that passes for the whole.

    A bucket's first loses the file `mark`, and a disk's is first renamed to `interim`.
    """
    if is_remote(folder):
        remove(folder / mark)
    elif folder.exists():
        remove(interim)
        folder = folder.rename(interim)
    remove(folder)


def is_full(error: BaseException) -> bool:
    """Knows a full disk by the text, since TensorStore and safetensors have their own errors."""
    cause = error.__cause__
    return any(text in str(error) for text in _FULL) or bool(cause and is_full(cause))


@contextlib.contextmanager
def explaining_full_disk(workdir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_full(error):
            raise
        # Not quoted whole: TensorStore's wording would pass for a lack of memory.
        reason = next((text for text in _FULL if text in str(error)), _FULL[0])
        raise UserError(
            f"The disk is full ({reason}). What {workdir} had saved is intact. Free "
            "some space or lower checkpoint.keep, and the same command resumes."
        ) from error


@contextlib.contextmanager
def explaining_access(path: Path) -> Iterator[None]:
    """Wraps the first use of a bucket. A later failure is an outage, which a restart may mend."""
    try:
        yield
    except Exception as error:  # The client and its credentials raise many kinds.
        if isinstance(error, UserError) or not is_remote(path):
            raise
        raise UserError(
            f"Cannot use {path}: {first_line(error)}. Check that the bucket exists and that this "
            "machine's account may use it; elsewhere, run `gcloud auth application-default login`."
        ) from error


def strict(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON does not have, by null."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(strict(row)) + "\n" for row in rows)


def read_object(path: Path) -> dict[str, Any]:
    """Returns a JSON file's object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, OSError) as error:
        raise UserError(
            f"Cannot read {path} as a JSON object: {first_line(error)}. Repair or replace it."
        ) from error


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a file that may be missing, without any line that a crash cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows
