"""Each token's text, for rows that were saved with ids alone."""

import codecs
import functools
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from opd_jax import storage
from opd_jax.reporting.runs import Run, mapping
from opd_jax.text import vocabulary

_FILE = "tokenizer.json"


class TokenText:
    """Looks for the student's tokenizer at the first call, and never downloads it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.gave_ids = False

    def __call__(self, ids: Sequence[int]) -> list[str]:
        """A character that several tokens spell goes to the last of them."""
        table = self._table
        self.gave_ids |= not table
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        meanings = (table[i] if 0 <= i < len(table) else None for i in ids)
        return [
            decode(f"[{token_id}]".encode() if meaning is None else meaning, place == len(ids))
            for place, (token_id, meaning) in enumerate(zip(ids, meanings, strict=True), 1)
        ]

    @functools.cached_property
    def _table(self) -> vocabulary.Vocabulary:
        import tokenizers

        for path in self._candidates():
            try:
                tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
            except (OSError, ValueError):
                continue
            # All that `token_bytes` asks of transformers' wrapper, which takes seconds to import.
            added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
            wrapper = types.SimpleNamespace(
                backend_tokenizer=tokenizer,
                get_vocab=tokenizer.get_vocab,
                get_added_vocab=added.copy,
            )
            return vocabulary.token_bytes(wrapper)
        return []

    def _candidates(self) -> Iterator[Path]:
        yield from (self._run.path / folder / _FILE for folder in ("export", "export_best"))
        student = str(self._run.config.get("student.model", ""))
        if not student or storage.is_remote(student):
            return
        yield storage.locate(student) / _FILE
        import huggingface_hub

        revision = mapping(self._run.record.get("model_revisions")).get("student")
        try:
            cached = huggingface_hub.try_to_load_from_cache(student, _FILE, revision=revision)
        except ValueError:  # It is a folder that has gone, and no hub name.
            return
        if isinstance(cached, str):
            yield Path(cached)
