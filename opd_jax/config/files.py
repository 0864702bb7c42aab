"""Finds and runs config files: `PATH[:PRESET]`."""

import dataclasses
import inspect
import re
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from opd_jax.config import overrides as overriding
from opd_jax.config import schema
from opd_jax.errors import UserError, first_line, suggestion


def default_config() -> ConfigDict:
    """Returns a config with every setting at its default."""
    return ConfigDict(dataclasses.asdict(schema.Settings()), type_safe=False)


def load_config(
    spec: str | Path = schema.DEFAULT_CONFIG, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Loads a config file or `FILE:PRESET`, with overrides such as `{"rollout.prompts": 4}`."""
    path, preset = split(str(spec))
    config = default_config()
    for key, value in dotted_items(_call_get_config(path, preset).to_dict()):
        overriding.assign(config, key, value)
    config.origin = str(spec)
    in_file = config.to_dict()
    for key, value in (overrides or {}).items():
        overriding.check_name(key, value, in_file, config.to_dict())
        overriding.apply(config, key, value)
    for key in overrides or {}:
        overriding.warn_if_shadowed(key, config.to_dict())
    return config


def split(spec: str) -> tuple[str, str]:
    """Returns the path and the preset, which may be empty."""
    match = re.fullmatch(r"(.*?\.py):(.*)", spec)
    return (match[1], match[2]) if match else (spec, "")


def presets(path: str) -> tuple[str, ...]:
    """Returns the names that a config file lists in `PRESETS`, from the largest to the smallest."""
    return tuple(_run(path).get("PRESETS", ()))


def dotted_items(values: Mapping[str, Any], deep: bool = False) -> list[tuple[str, Any]]:
    """Returns each setting under its `section.name` key. `deep` opens their dictionaries too."""
    items = []
    for name, value in values.items():
        if isinstance(value, Mapping):
            inside = dotted_items(value, deep) if deep else value.items()
            items += [(f"{name}.{inner}", setting) for inner, setting in inside]
        else:
            items.append((name, value))
    return items


def _locate(path: str) -> Path:
    given = Path(path).expanduser()
    if given.is_file():
        return given
    package = Path(__file__).resolve().parent.parent
    # A wheel carries the configs inside the package; a checkout keeps them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    bundled = {f"configs/{file.name}": file for file in folder.glob("*.py")}
    if given.as_posix() not in bundled:
        raise UserError(f"There is no config file {path}. {suggestion(path, bundled)}")
    return bundled[given.as_posix()]


def _run(path: str) -> dict[str, Any]:
    file = _locate(path)
    try:
        # Not imported: with its folder on sys.path, math.py would shadow the standard library's.
        return runpy.run_path(str(file))
    except Exception as error:
        raise _broken(file, error) from error


def _call_get_config(path: str, preset: str) -> ConfigDict:
    names = _run(path)
    get_config = names.get("get_config")
    if not callable(get_config):
        raise UserError(f"{path} defines no get_config(). Add one that returns a ConfigDict.")
    parameters = list(inspect.signature(get_config).parameters.values())
    if preset and not parameters:
        raise UserError(f"{path} has no presets. Remove ':{preset}'.")
    known = [*names.get("PRESETS", ()), *names.get("ABLATIONS", ())]
    if preset and known and preset not in known:
        for part in preset.split(",") if "ABLATIONS" in names else [preset]:
            if part not in known:
                raise UserError(f"{path} has no preset {part}. {suggestion(part, known)}")
    try:
        config = get_config(preset) if preset else get_config()
    except UserError:
        raise
    except Exception as error:
        raise _broken(_locate(path), error) from error
    if not isinstance(config, ConfigDict):
        raise UserError(
            f"get_config() in {path} returned {type(config).__name__}. Return a ConfigDict, "
            "such as one from opd_jax.default_config()."
        )
    return config


def _broken(file: Path, error: Exception) -> UserError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file)]
    place = f"{file}, line {lines[-1]}" if lines else str(file)
    return UserError(f"{place}: {type(error).__name__}: {first_line(error)}. Fix the config file.")
