"""Lists and opens files, local or in Cloud Storage."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opd_jax.errors import UserError, first_line

WILDCARD = re.compile(r"[*?\[]")


def matching(pattern: str) -> list[str]:
    """Returns the file that a path names, or those that a glob matches, in order of name."""
    if pattern.startswith("gs://"):
        with _explaining_storage_errors(pattern):
            found = _storage().glob(pattern, detail=True)
        # An object whose name ends in a slash only marks a folder.
        files = (p for p, info in found.items() if info["type"] == "file" and not p.endswith("/"))
        return sorted(f"gs://{path.lstrip('/')}" for path in files)
    local = _expanded(pattern)
    if os.path.exists(local):  # noqa: PTH110 - Path's raises for a name that is too long.
        return [] if Path(local).is_dir() else [local]
    return sorted(path for path in glob.glob(local, recursive=True) if Path(path).is_file())  # noqa: PTH207


def inside(folder: str) -> dict[str, str] | None:
    """Returns each file's path by its name within the folder, or None if there is no folder."""
    if folder.startswith("gs://"):
        root = folder.removeprefix("gs://").rstrip("/") + "/"
        with _explaining_storage_errors(folder):
            found = [path.lstrip("/") for path in _storage().find(f"gs://{root}")]
        return {p.removeprefix(root): f"gs://{p}" for p in found if p.startswith(root)} or None
    if not os.path.isdir(local := _expanded(folder)):  # noqa: PTH112
        return None
    names = glob.glob("**", root_dir=local, recursive=True)  # noqa: PTH207 - It follows links.
    return {name: str(Path(local, name)) for name in names if not Path(local, name).is_dir()}


def exists(source: str) -> bool:
    return bool(matching(source)) or inside(source) is not None


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if path.startswith("gs://"):
            # Fetched first, so that a lost connection is not taken for a damaged file.
            with _explaining_storage_errors(path), _storage().open(path, "rb") as remote:
                file = stack.enter_context(seekable_copy(remote))
        else:
            file = stack.enter_context(Path(path).open("rb"))
        yield file


@contextlib.contextmanager
def seekable_copy(file: Any) -> Iterator[Any]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user.


def _storage() -> Any:
    import fsspec

    # An emulator needs no credentials, and the search for them would ask a metadata server.
    options = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
    return fsspec.filesystem("gs", use_listings_cache=False, **options)


@contextlib.contextmanager
def _explaining_storage_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client and its credentials raise many kinds.
        raise UserError(
            f"Cloud Storage did not give {path}: {first_line(error)}. Check the path and the "
            "connection; for a private bucket, run `gcloud auth application-default login`."
        ) from error
