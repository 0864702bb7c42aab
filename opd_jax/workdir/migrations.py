"""This reads what earlier releases stored. No other module knows that their formats differed.

Format 1 knew a local model by samples of its weights, and kept neither the student's small files
nor lists of what it wrote. Without a list, `keeping` sets aside whatever it would replace.
Its tokenizers were those that `AutoTokenizer` rebuilds, and it did not look into a grader that is
a `functools.partial` or another callable object.
"""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from opd_jax import storage
from opd_jax.config.schema import CUSTOM
from opd_jax.config.validation import REMOVED_FROM_TRAIN
from opd_jax.data import grader_identity
from opd_jax.data.prompt_set import PromptSet
from opd_jax.errors import UserError
from opd_jax.models import source
from opd_jax.text.chat import ChatFormat

FORMAT_VERSION = 2

# Why the same data and settings can give a run of the first release other prompts.
ROWS_READ_WHOLE = (
    "If nothing has changed, the run began under a version that left a row's options, context, "
    "system prompt or tools out of its prompt, or did not render its response by the chat template."
)

_SAMPLED = "sha256:"


def config(stored: Any) -> Any:
    """Returns a stored config without the settings that are gone. None of them changed a result."""
    if not isinstance(stored, dict):
        return stored
    kept = {key: config(value) for key, value in stored.items()}
    if isinstance(train := kept.get("train"), dict):
        kept["train"] = {
            key: value for key, value in train.items() if key not in REMOVED_FROM_TRAIN
        }
    # Format 1 stored a callable dataclass as its fields, and other callable objects by this name.
    for section, key in (("eval", "grader"), ("objective", "name")):
        if isinstance(own := kept.get(section), dict) and isinstance(own.get(key), dict):
            own[key] = f"{CUSTOM}function"
    return kept


def record(stored: dict[str, Any]) -> dict[str, Any]:
    """Before `data.holdout_seed`, a run's `seed` chose its held-out prompts.

    The record says so, and the setting stays at its default, so the run's command still matches.
    """
    return {"holdout_seed": stored["config"].get("seed", 0)} | stored


def revision(stored: str, model: str) -> str:
    """Returns a stored revision as it is written now, if the folder `model` still matches it."""
    if not stored.startswith(_SAMPLED) or (files := source.open_model(model)).commit:
        return stored
    digest = hashlib.sha256((files.folder / "config.json").read_bytes())
    for path in files.weight_files():
        size = storage.size(path)
        for offset in range(0, size, max(size // 64, 2**16)):
            digest.update(storage.read_range(path, offset, min(offset + 2**16, size)))
    return files.revision() if stored == _SAMPLED + digest.hexdigest() else stored


def require_same_prompts(
    prompts: PromptSet, models: Sequence[source.ModelSource], stored_digest: str, way_on: str
) -> None:
    """Names the cause if a run's prompts differ only because format 1 made them otherwise."""
    problems, student, teacher, settings = prompts.inputs

    def gives_stored(chats: Sequence[ChatFormat]) -> bool:
        # Format 1 kept the prompts that are past a model's context.
        ours, theirs = (dataclasses.replace(chat, context=sys.maxsize) for chat in chats)
        return PromptSet(problems, ours, theirs, settings, stored_digest).digest() == stored_digest

    context = min(student.context, teacher.context)
    if context < settings.data.max_prompt_tokens and gives_stored([student, teacher]):
        raise UserError(
            f"This run has been training on prompts longer than a model's context of {context} "
            f"tokens. They are now skipped, which would change its order. {way_on}"
        )
    chats, changed = _with_rebuilt_tokenizers([student, teacher], models)
    if changed and gives_stored(chats):
        raise UserError(
            f"This run has been training on other token ids than the tokenizer.json of "
            f"{' or '.join(dict.fromkeys(changed))} gives. That file now decides, which would "
            f"change its prompts. {way_on}"
        )


def _with_rebuilt_tokenizers(
    chats: Sequence[ChatFormat], models: Sequence[source.ModelSource]
) -> tuple[list[ChatFormat], list[str]]:
    """Returns the chats as format 1 had them, and the models whose tokenizers differed."""
    import transformers

    rebuilt, changed = [], []
    for chat, model in zip(chats, models, strict=True):
        try:
            old = transformers.AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
        except Exception:
            return [], []  # Then format 1 cannot have run with these files.
        old.chat_template = chat.tokenizer.chat_template
        rebuilt.append(dataclasses.replace(chat, tokenizer=old))
        if old.backend_tokenizer.to_str() != chat.tokenizer.backend_tokenizer.to_str():
            changed.append(model.name)
    return rebuilt, changed


def graders(grader: Any) -> list[Any]:
    """Lists the grader, and then any stand-in that has the label which format 1 stored for it."""
    if grader is None or (
        hasattr(grader, "__name__") and not isinstance(grader, functools.partial)
    ):
        return [grader]
    own = {"__name__": type(grader).__name__} | getattr(grader, "__dict__", {})
    return [grader, types.SimpleNamespace(**own)]


def rewards(stored: Mapping[str, str], grader: Any) -> Mapping[str, str]:
    """Leaves out the digests that cannot be compared. The resumed run records them anew."""
    unknown = ["the edit to eval.grader"]
    if stored.get(unknown[0]) not in [grader_identity.label(own) for own in graders(grader)[1:]]:
        return stored
    if len({*map(grader_identity.reads_rows, graders(grader))}) > 1:
        unknown.append("the edit to the answers of data.source")
    return {what: digest for what, digest in stored.items() if what not in unknown}


def require_same_grading(stored: Mapping[str, str], now: Mapping[str, str], way_on: str) -> None:
    """Names the cause if a run's rewards came from the built-in grader of format 1."""
    if any(stored.get(what) == "built-in" and now[what].startswith("built-in") for what in now):
        raise UserError(
            "This run's rewards came from an earlier version of the built-in grader, which judged "
            f"some answers otherwise. Resuming it would change what it learns. {way_on}"
        )
