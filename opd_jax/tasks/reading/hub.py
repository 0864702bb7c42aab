"""Rows of a data set on the Hugging Face hub. Only its card and data files are fetched."""

import contextlib
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from opd_jax.errors import UserError, first_line
from opd_jax.models import hub
from opd_jax.tasks.reading import files, hub_splits
from opd_jax.tasks.reading.layout import Layout
from opd_jax.tasks.reading.rows import PlacedRow

_log = logging.getLogger(__name__)

SYNTAX = re.compile(
    r"hf:(?P<name>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[^:]+))?(?P<choices>(:[^:]*){0,2})"
)


def read(source: str, layout: Layout, default_split: str) -> Iterator[PlacedRow]:
    parts = SYNTAX.fullmatch(source)
    if not parts:
        raise UserError(
            f"{layout.setting} is {source}. Write hf:OWNER/NAME[@REVISION][:CONFIG][:SPLIT], "
            "such as hf:openai/gsm8k:main:test."
        )
    complaint = f"The Hugging Face hub did not give {source}"
    repository, names = hub.ask(lambda: _open(parts, default_split), complaint)
    for name in names:
        yield from files.read_file(hub.ask(partial(repository.fetch, name), complaint), layout)


def _open(parts: re.Match[str], default_split: str) -> tuple["_Repository", list[str]]:
    """Returns the data set and the names of the chosen split's files."""
    source, choices = parts.string, parts["choices"].split(":")[1:]
    repository = _Repository(parts["name"], parts["revision"] or "main")
    try:
        names = hub_splits.choose(source, repository.configs(), choices, default_split)
        if missing := sorted(set(names).difference(repository.files)):
            more = f" and {len(missing) - 3:,} more" if len(missing) > 3 else ""
            raise UserError(
                f"The hub did not answer, and the cache lacks files of {source}: "
                f"{', '.join(missing[:3])}{more}. Run once with a connection to fetch them."
            )
    except UserError:
        # What the cache lacks, the hub may yet give.
        if repository.failure and hub.may_pass(repository.failure):
            raise repository.failure from repository.failure.__cause__
        raise
    if repository.failure:
        _log.warning("The hub did not answer, so %s is read from the files in the cache.", source)
    return repository, names


class _Repository:
    """A data set's files: the hub's, or without a connection those in the cache."""

    def __init__(self, name: str, revision: str) -> None:
        import huggingface_hub

        self._hub, self._name, self._revision = huggingface_hub, name, revision
        self._cached: Path | None = None
        # Why the hub did not answer, if the cache stands in for it.
        self.failure: Exception | None = None
        try:
            info = huggingface_hub.HfApi().dataset_info(name, revision=revision, timeout=30)
            self.files = [file.rfilename for file in info.siblings]
        except huggingface_hub.errors.RepositoryNotFoundError:
            raise
        except Exception as error:
            if not (folder := self._cached_snapshot(revision)):
                raise
            self._cached, self.failure = folder, error
            found = (path for path in folder.rglob("*") if path.is_file())
            self.files = [path.relative_to(folder).as_posix() for path in found]

    def _cached_snapshot(self, revision: str) -> Path | None:
        with contextlib.suppress(Exception):
            return Path(
                self._hub.snapshot_download(
                    self._name, repo_type="dataset", revision=revision, local_files_only=True
                )
            )
        return None

    def configs(self) -> hub_splits.Configs:
        path = self.fetch("README.md") if "README.md" in self.files else None
        try:
            card = self._hub.metadata_load(path) if path else None
            return hub_splits.configs(card or {}, self.files, partial=self._cached is not None)
        except Exception as error:  # A card can hold anything, and asking again will not mend it.
            raise UserError(
                f"Cannot read the card of {self._name}: {first_line(error)}. Name another "
                "revision, or download its files and give their path."
            ) from error

    def fetch(self, file: str) -> str:
        if self._cached:
            return str(self._cached / file)
        return self._hub.hf_hub_download(
            self._name, file, repo_type="dataset", revision=self._revision
        )
