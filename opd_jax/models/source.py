"""This finds a model's files in a folder, a bucket or the hub. Weights are read on demand."""

import dataclasses
import fnmatch
import hashlib
from pathlib import Path
from typing import Any

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.models import hub
from opd_jax.text.tokenizer import NAMED_TEMPLATES

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# Never code, and never a pickle.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    WEIGHTS_INDEX,
)


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    # The hub's commit, or None for a local folder.
    commit: str | None
    # The weights stay in its folder, and `folder` may be only a copy of the small files.
    _mirror: storage.Mirror | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def weights_folder(self) -> Path:
        return self._mirror.folder if self._mirror else self.folder

    @property
    def place(self) -> str:
        """Names where the weights are, the same under any name that leads there."""
        return str(storage.absolute(self.weights_folder))

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Returns the file's object, or an empty one if there is no such file."""
        return storage.read_object(self.folder / file_name)

    def weight_files(self) -> list[Path]:
        """Lists the safetensors files, which are downloaded now if need be."""
        shards = self.read_json(WEIGHTS_INDEX).get("weight_map", {}).values()
        # Saving one file over shards can leave their index behind. transformers ignores it too.
        folder = self.weights_folder
        names = [WEIGHTS] if (folder / WEIGHTS).is_file() or not shards else sorted(set(shards))
        if self.commit:
            hub.download(self.name, self.commit, names)
        for name in names:
            if not (folder / name).is_file():
                raise UserError(
                    f"{self.name} has no {name}. Weights must be complete and in safetensors "
                    "format: pickled ones (pytorch_model.bin) are never opened. Save the model "
                    "again with save_pretrained()."
                )
        return [folder / name for name in names]

    def revision(self) -> str:
        """Returns the hub's commit, or for a folder a checksum of its config and its weights."""
        if self.commit:
            return self.commit
        sums = map(storage.checksum, [self.folder / "config.json", *self.weight_files()])
        return f"crc32c:{hashlib.sha256(' '.join(sums).encode()).hexdigest()}"

    def small_files(self) -> list[str]:
        """Names the configs and the tokenizer's files, relative to the folder."""
        return _small_files(self.folder)


def _small_files(folder: Path) -> list[str]:
    names = [path.name for path in folder.glob("*")]
    names += [f"{NAMED_TEMPLATES}/{path.name}" for path in (folder / NAMED_TEMPLATES).glob("*")]
    return sorted(name for name in names if any(fnmatch.fnmatch(name, p) for p in _SMALL_FILES))


def open_model(name: str, revision: str | None = None) -> ModelSource:
    """Opens a folder, or downloads a hub model's config and tokenizer, at `revision` if given."""
    path = storage.locate(name)
    if storage.is_folder(path):
        mirror = storage.Mirror(path)  # transformers reads tokenizers only from a disk.
        mirror.download(_small_files)
        source = ModelSource(name, mirror.local, None, mirror)
    elif path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(
            f"The model {name} is not a folder. Give the folder that holds its config.json, "
            "or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    else:
        folder = hub.download(name, revision, _SMALL_FILES)
        source = ModelSource(name, folder, folder.name)
    if not (source.folder / "config.json").is_file():
        raise UserError(f"{name} has no config.json. Give a model in Hugging Face's format.")
    return source
