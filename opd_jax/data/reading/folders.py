"""Chooses the files of a folder that hold its rows."""

import json
import posixpath
import re
from collections.abc import Mapping

from opd_jax.data.reading import cards, labels, locations, names
from opd_jax.errors import UserError, first_line

_LISTS_CONFIGS = re.compile(r"\s*---\s.*?^configs:", re.DOTALL | re.MULTILINE)


def choose(
    folder: str, paths: Mapping[str, str], default_split: str
) -> tuple[list[str], labels.Names]:
    """Takes each file's path by its name in the folder. Returns the paths of one split."""
    found = sorted(filter(names.holds_data, paths))
    card = _text(paths["README.md"]) if "README.md" in paths else ""
    fix = f"Name the files that you want, with commas or a glob such as '{folder.rstrip('/')}/a*'."
    classes: labels.Names = {}
    if "dataset_dict.json" in paths:
        splits = _listed(paths["dataset_dict.json"], "splits")
        fix = f"Name the folder of one, such as {posixpath.join(folder, splits[0])}."
        split = cards.choose_split(folder, splits, "", default_split, fix)
        found = _saved_shards(split, paths)
    elif _LISTS_CONFIGS.match(card):
        found, classes = cards.choose(folder, card, found, [], default_split, fix)
    else:
        found = names.of_one_split(folder, _without_by_products(found, paths), default_split, fix)
        _require_one_copy(folder, found, fix)
    if not found:
        raise UserError(f"The folder {folder} has no {names.FORMATS} files. Check the path.")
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
        if (first := stems.setdefault(names.SUFFIX.sub("", name), name)) != name:
            raise UserError(f"{folder} has {first} and {name}, which may be the same rows. {fix}")
    # Any text would pass for prompts.
    texts = [name for name in found if names.format_of(name) == "txt"]
    if 0 < len(texts) < len(found):
        raise UserError(f"{folder} has data files and {texts[0]}, which may be notes. {fix}")
