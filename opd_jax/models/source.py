"""This finds a model's files in a folder, a bucket or the hub. Weights are read on demand."""

import dataclasses
import fnmatch
import hashlib
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.models import hub, peft
from opd_jax.text import tokenizer
from opd_jax.text.tokenizer import NAMED_TEMPLATES

CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_CHECKPOINTS = "checkpoints", "checkpoints_best"
# Never code, and never a pickle.
_SMALL_FILES = (
    CONFIG,
    GENERATION,
    ADAPTER_CONFIG,
    "*processor_config.json",
    "chat_template.json",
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
    # What an adapter changes. Its `folder` is then a temporary one, with the small files of both.
    base: "ModelSource | None" = None
    _both: Any = dataclasses.field(default=None, repr=False, compare=False)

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
        names = [ADAPTER_WEIGHTS] if self.base else names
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
        """Returns the hub's commit, or for a folder a checksum of its config and its weights.

        An adapter's is followed by its base's.
        """
        if self.commit:
            own = self.commit
        else:
            config = self.folder / (ADAPTER_CONFIG if self.base else CONFIG)
            sums = map(storage.checksum, [config, *self.weight_files()])
            own = f"crc32c:{hashlib.sha256(' '.join(sums).encode()).hexdigest()}"
        return f"{own}+{self.base.revision()}" if self.base else own

    def small_files(self) -> list[str]:
        """Names the configs and the tokenizer's files, relative to the folder."""
        return [name for name in _small_files(self.folder) if name != ADAPTER_CONFIG]


def _small_files(folder: Path) -> list[str]:
    names = [path.name for path in folder.glob("*")]
    names += [f"{NAMED_TEMPLATES}/{path.name}" for path in (folder / NAMED_TEMPLATES).glob("*")]
    return sorted(name for name in names if any(fnmatch.fnmatch(name, p) for p in _SMALL_FILES))


def open_model(name: str, revision: str | None = None, within: tuple[str, ...] = ()) -> ModelSource:
    """Opens a folder, or downloads a hub model's config and tokenizer, at `revision` if given.

    `within` has the places of the adapters whose base this is.
    """
    path, (revision, _, of_base) = storage.locate(name), (revision or "").partition("+")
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
        folder = hub.download(name, revision or None, _SMALL_FILES)
        source = ModelSource(name, folder, folder.name)
    if (source.folder / ADAPTER_CONFIG).is_file():
        return _with_base(source, of_base, within)
    if not source.commit and "model_type" not in source.read_json(CONFIG):
        _refuse_part_of_a_run(name, path)
    if not (source.folder / CONFIG).is_file():
        raise UserError(f"{name} has no config.json. Give a model in Hugging Face's format.")
    return source


def _refuse_part_of_a_run(name: str, path: Path) -> None:
    """Points to `export` if the folder is a workdir, or anything among its checkpoints."""
    path = storage.absolute(path)
    holders = (folder for folder in (path, *path.parents) if folder.name in _CHECKPOINTS)
    for workdir in (path, *(holder.parent for holder in holders)):
        if "format_version" in storage.read_object(workdir / CONFIG):
            inside = path.parts[len(workdir.parts) :]
            kind = "among a run's checkpoints" if inside else "the workdir of a run"
            command, export = ["opd", "export", f"--workdir={workdir}"], "export"
            if inside[1:] and (step := inside[1]).isdecimal():
                command, export = [*command, f"--step={step}"], f"export_{step}"
            raise UserError(
                f"{name} is {kind}, and not a model. Give {workdir / export}, which "
                f"`{shlex.join(command)}` writes."
            )


def _with_base(adapter: ModelSource, revision: str, within: tuple[str, ...]) -> ModelSource:
    config, folder = adapter.read_json(ADAPTER_CONFIG), adapter.weights_folder
    peft.check(config, adapter.name)
    if any((folder / name).is_file() for name in (WEIGHTS, WEIGHTS_INDEX)):
        raise UserError(
            f"{adapter.name} holds both a whole model and an adapter, which may be merged into it "
            "already. Move one of them to a folder of its own."
        )
    mend = f"Correct base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.name}."
    if not (name := config.get("base_model_name_or_path")) or adapter.place in within:
        raise UserError(f"An adapter needs another model as its base. {mend}")
    try:
        revision = revision or str(config.get("revision") or "")
        base = open_model(str(name), revision, (*within, adapter.place))
    except UserError as error:
        raise UserError(f"The base of an adapter cannot be opened. {error} {mend}") from error

    has_tokenizer = (adapter.folder / tokenizer.CONFIG).is_file()
    files = {
        name: base.folder
        for name in base.small_files()
        if not has_tokenizer or name in (CONFIG, GENERATION) or "processor" in name
    }
    files |= {name: adapter.folder for name in _small_files(adapter.folder) if name != CONFIG}
    both = tempfile.TemporaryDirectory(prefix="opd_jax-")
    for name, origin in files.items():
        Path(both.name, name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin / name, Path(both.name, name))
    mirror = adapter._mirror or storage.Mirror(folder)
    return ModelSource(adapter.name, Path(both.name), adapter.commit, mirror, base, both)
