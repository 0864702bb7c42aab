"""Chooses the files that hold one split of a data set, by their names, its folder or its card."""

import collections
import json
import logging
import posixpath
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax.data.reading import locations, rows
from opd_jax.errors import UserError, first_line, suggestion

_log = logging.getLogger(__name__)

FORMATS = "JSONL, JSON, parquet, Arrow, CSV, TSV, text or xlsx"
SUFFIX = re.compile(
    r"\.(jsonl|ndjson|json|parquet|arrow|feather|csv|tsv|txt|xlsx|xlsm)(\.(?:gz|zstd?|bz2|xz))?$",
    re.IGNORECASE,
)
# Hidden files, what macOS, Spark and an open workbook leave behind, and a data set's own papers.
_NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$|_(started|committed|temporary|delta_log)"
    r"|(config|dataset_infos?|dataset_dict|state)\.json$"
    r"|(readme|licen[cs]e|notice|citation|changelog|requirements)[^/]*\.txt$)",
    re.IGNORECASE,
)
_SPLITS = {
    "train": re.compile(r"train(ing)?(set|data)?"),
    "validation": re.compile(r"(validation|valid|val|dev)(set|data)?"),
    "test": re.compile(r"(test|testing|eval|evaluation|holdout|heldout)(set|data)?|testmini"),
}
_WORD = re.compile(r"(?i:h[eo]ld.out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_LISTS_CONFIGS = re.compile(r"\s*---\s.*?^configs:", re.DOTALL | re.MULTILINE)

_ELSEWHERE = re.compile(r"^/|://|::|(^|/)\.\.(/|$)")


def holds_data(name: str) -> bool:
    return bool(SUFFIX.search(name)) and not _NOT_DATA.search(name)


def format_of(name: str) -> str:
    return found[1].lower() if (found := SUFFIX.search(name)) else ""


def of_one_split(source: str, names: Sequence[str], wanted: str, fix: str) -> list[str]:
    """Returns all the names, or if they tell of several splits, those of the `wanted` one."""
    by_split = collections.defaultdict(list)
    for name in names:
        words = [re.sub("[^a-z]", "", word.lower()) for word in _WORD.findall(name)]
        splits = [split for split, form in _SPLITS.items() if any(map(form.fullmatch, words))]
        by_split[" or ".join(splits)].append(name)
    if len(by_split) <= 1:
        return list(names)
    examples = ", ".join(found[0] for found in by_split.values())
    if unclear := [found[0] for split, found in by_split.items() if split not in _SPLITS]:
        raise UserError(
            f"{source} holds splits ({examples}), and it is not clear which one {unclear[0]} "
            f"belongs to. {fix}"
        )
    if wanted not in by_split:
        raise UserError(f"{source} holds several splits ({examples}), and none is {wanted}. {fix}")
    _log.info("Reading the %s split of %s.", wanted, source)
    return by_split[wanted]


def files_in_folder(
    folder: str, paths: Mapping[str, str], default_split: str
) -> tuple[list[str], rows.ClassNames]:
    """Takes each file's path by its name in the folder. Returns the paths of one split."""
    found = sorted(filter(holds_data, paths))
    card = _text(paths["README.md"]) if "README.md" in paths else ""
    fix = f"Name the files that you want, with commas or a glob such as '{folder.rstrip('/')}/a*'."
    classes: rows.ClassNames = {}
    if "dataset_dict.json" in paths:
        splits = _listed(paths["dataset_dict.json"], "splits")
        fix = f"Name the folder of one, such as {posixpath.join(folder, splits[0])}."
        split = choose_split(folder, splits, "", default_split, fix)
        found = _saved_shards(split, paths)
    elif _LISTS_CONFIGS.match(card):
        found, classes = files_by_card(folder, card, found, [], default_split, fix)
    else:
        found = of_one_split(folder, _without_by_products(found, paths), default_split, fix)
        _require_one_copy(folder, found, fix)
    if not found:
        raise UserError(f"The folder {folder} has no {FORMATS} files. Check the path.")
    return [paths[name] for name in found], classes


def _without_by_products(found: list[str], paths: Mapping[str, str]) -> list[str]:
    """Where a program made a folder, it also holds rejected rows, logs or caches."""
    made: dict[str, list[str]] = {}
    for name in paths:
        folder, file = posixpath.split(name)
        if file == "state.json" and posixpath.join(folder, "dataset_info.json") in paths:
            made[folder] = _saved_shards(folder, paths)
        elif file == "responses_dropped.jsonl":
            made[folder] = [_present(posixpath.join(folder, "responses.jsonl"), paths, name)]
        elif name == "write/record.json" or name.endswith("/write/record.json"):
            folder = posixpath.dirname(folder)
            made[folder] = [_present(posixpath.join(folder, "responses.jsonl"), paths, name)]
    prefixes = tuple(posixpath.join(folder, "") for folder in made)
    others = [name for name in found if not name.startswith(prefixes)]
    return sorted(others + [name for own in made.values() for name in own])


def _saved_shards(folder: str, paths: Mapping[str, str]) -> list[str]:
    """Returns the files that `save_to_disk` wrote last."""
    state = _present(posixpath.join(folder, "state.json"), paths, "dataset_dict.json")
    shards = _listed(paths[state], "_data_files", "filename")
    return [_present(posixpath.join(folder, shard), paths, state) for shard in shards]


def _present(name: str, paths: Mapping[str, str], witness: str) -> str:
    if name not in paths:
        raise UserError(
            f"{paths[witness]} belongs with {name}, which is missing. Finish writing the folder, "
            "or copy it again."
        )
    return name


def _listed(path: str, key: str, field: str = "") -> list[str]:
    try:
        return [str(item[field] if field else item) for item in json.loads(_text(path))[key]]
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Save it again.") from error


def _text(path: str) -> str:
    with locations.opened(path) as file:
        return file.read(2**24).decode("utf-8-sig", "replace")


def _require_one_copy(folder: str, found: list[str], fix: str) -> None:
    stems: dict[str, str] = {}
    for name in found:
        if (first := stems.setdefault(SUFFIX.sub("", name), name)) != name:
            raise UserError(f"{folder} has {first} and {name}, which may be the same rows. {fix}")
    # Any text would pass for prompts.
    texts = [name for name in found if format_of(name) == "txt"]
    if 0 < len(texts) < len(found):
        raise UserError(f"{folder} has data files and {texts[0]}, which may be notes. {fix}")


def files_by_card(
    source: str,
    card: str,
    files: Sequence[str],
    choices: Sequence[str],
    default_split: str,
    fix: str,
) -> tuple[list[str], rows.ClassNames]:
    """Returns the files of `[config, split]`. One choice is a config, if there is such a one.

    `datasets` is shown the files' names only. So no script can run, no other split is fetched, and
    it works without a connection. Its own readers would turn a table's text `070` into a number.
    """
    # Importing `datasets` takes seconds.
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    if not files:
        raise UserError(
            f"{source} has no {FORMATS} files, and a data set's script is never run. "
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
        found = _files_of_config(source, configs[config], files, split, default_split, fix)
        info = DatasetInfosDict.from_dataset_card_data(data).get(config)
        return found, rows.class_names_in(info.features.to_dict() if info and info.features else {})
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


def _files_of_config(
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
            f"The card of {source} lists the split {split}, but it has no {FORMATS} files. {fix}"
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
        by_format[format_of(file)].append(file)

    def merit(kind: str) -> tuple[bool, bool, int, bool]:
        is_usual = kind not in ("txt", "xlsx", "xlsm", "arrow", "feather")
        return is_usual, kind != "txt", len(by_format[kind]), kind == "parquet"

    return by_format[max(by_format, key=merit)]
