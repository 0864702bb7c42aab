"""What the name of a file or a sheet says: whether it holds data, and of which split."""

import collections
import logging
import re
from collections.abc import Sequence

from opd_jax.errors import UserError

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
