"""Asks `datasets` which files make up a config and a split of a data set with a card.

It is shown the files' names only. So no script can run, no other split is fetched, and it works
without a connection. Its own readers would turn the text `070` of a table into a number.
"""

import collections
import logging
import posixpath
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from opd_jax.data.reading import labels, names
from opd_jax.errors import UserError, first_line, suggestion

_log = logging.getLogger(__name__)

_ELSEWHERE = re.compile(r"^/|://|::|(^|/)\.\.(/|$)")


def choose(
    source: str,
    card: str,
    files: Sequence[str],
    choices: Sequence[str],
    default_split: str,
    fix: str,
) -> tuple[list[str], labels.Names]:
    """Returns the files of `[config, split]`. One choice is a config, if there is such a one."""
    # Importing `datasets` takes seconds.
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    if not files:
        raise UserError(
            f"{source} has no {names.FORMATS} files, and a data set's script is never run. "
            "Name a copy that has such files."
        )
    try:
        data = DatasetCard(card if card.lstrip().startswith("---") else "---\n{}\n---\n").data
        configs = MetadataConfigs.from_dataset_card_data(data) or MetadataConfigs(default={})
        if len(choices) == 1 and choices[0] not in configs:
            choices = ["", choices[0]]
        typed, split = [*choices, "", ""][:2]
        if (config := typed or configs.get_default_config_name()) not in configs:
            complaint = f"has no config {typed}" if typed else "needs one of its configs"
            raise UserError(f"{source} {complaint}. {suggestion(typed or split, configs)} {fix}")
        found = _files(source, configs[config], files, split, default_split, fix)
        info = DatasetInfosDict.from_dataset_card_data(data).get(config)
        return found, labels.in_features(info.features.to_dict() if info and info.features else {})
    except UserError:
        raise
    except Exception as error:  # A card can hold anything.
        raise UserError(
            f"Cannot read the card of {source}: {first_line(error)}. Name another revision, or "
            "give the paths of its data files."
        ) from error


def choose_split(source: str, splits: Collection[str], typed: str, default: str, fix: str) -> str:
    split = typed or (next(iter(splits)) if len(splits) == 1 else default)
    if split not in splits:
        raise UserError(f"{source} has no split {split}. {suggestion(split, splits)} {fix}")
    if not typed:
        _log.info("Reading the %s split of %s.", split, source)
    return split


def _files(
    source: str, config: Any, files: Sequence[str], split: str, default_split: str, fix: str
) -> list[str]:
    from datasets import data_files

    listed, folder = config.get("data_files"), (config.get("data_dir") or "").strip("/")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        for file in files:
            (root / _local(file)).parent.mkdir(parents=True, exist_ok=True)
            (root / file).touch()
        base = str(root / _local(folder))
        splits = (
            data_files.sanitize_patterns(listed) if listed else data_files.get_data_patterns(base)
        )
        split = choose_split(source, list(map(str, splits)), split, default_split, fix)
        found = []
        for pattern in splits[split]:
            try:
                found += data_files.resolve_pattern(posixpath.normpath(_local(pattern)), base)
            except FileNotFoundError:
                if listed and not data_files.contains_wildcards(pattern):
                    raise UserError(
                        f"{source} lacks {pattern}, which its card lists. {fix}"
                    ) from None
        found = [Path(path).relative_to(root).as_posix() for path in found]
    if not found:
        raise UserError(
            f"The card of {source} lists the split {split}, but it has no {names.FORMATS} files. "
            f"{fix}"
        )
    return found if listed else _of_one_format(sorted(set(found)))


def _local(path: str) -> str:
    if _ELSEWHERE.search(path):
        raise ValueError(f"{path} is outside the data set")
    return path


def _of_one_format(files: list[str]) -> list[str]:
    """Some data sets hold the same rows in two formats, or notes beside them."""
    by_format = collections.defaultdict(list)
    for file in files:
        by_format[names.format_of(file)].append(file)

    def merit(kind: str) -> tuple[bool, bool, int, bool]:
        is_usual = kind not in ("txt", "xlsx", "xlsm", "arrow", "feather")
        return is_usual, kind != "txt", len(by_format[kind]), kind == "parquet"

    return by_format[max(by_format, key=merit)]
