"""Downloads a model's files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from opd_jax.errors import UserError, first_line


def download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(patterns)
            )
        )
    except Exception as error:  # The client raises many kinds, and they change between versions.
        raise UserError(
            f"The model {name} is not a local folder, and the Hugging Face hub did not give it: "
            f"{first_line(error)}. Check the name and the connection; for a gated or private "
            "model, run `hf auth login`."
        ) from error
