"""Finds the class that a config names, and checks it against its options."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from opd_jax.errors import UserError, suggestion

BUILT_IN = {
    "alfworld": f"{__package__}.alfworld.environment:AlfWorld",
    "webshop": f"{__package__}.webshop:WebShop",
}
_FORMS = "Your own is named as package.module:Class or path/to/file.py:Class."


def find_class(environment: object) -> type:
    found = _named(environment) if isinstance(environment, str) else environment
    if not isinstance(found, type):
        raise UserError(f"An environment is a class or the name of one, not {found!r:.80}.")
    for method, argument in (("reset", "seed"), ("step", "action")):
        if not callable(getattr(found, method, None)):
            raise UserError(
                f"The environment {found.__name__} has no method {method}. "
                f"Add {method}(self, {argument}), returning an opd_jax.Observation."
            )
    return found


def check_options(environment: type, options: Mapping[str, Any]) -> None:
    signature = inspect.signature(environment)
    known = signature.parameters
    name = environment.__name__
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in known.values()):
        for option in options:
            if option not in known:
                hint = suggestion(str(option), known) if known else "It takes none."
                raise UserError(f"The environment {name} has no option {option}. {hint}")
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UserError(
            f"The environment {name} is {error}. Set it in environment.options."
        ) from None


def _named(name: str) -> object:
    place, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    if not place or not attribute:
        raise UserError(f"There is no environment {name!r}. {suggestion(name, BUILT_IN)} {_FORMS}")
    module = _from_file(Path(place).expanduser()) if place.endswith(".py") else _imported(place)
    if not hasattr(module, attribute):
        defined = [key for key, value in vars(module).items() if hasattr(value, "reset")]
        hint = suggestion(attribute, defined) if defined else "It defines no environment."
        raise UserError(f"{place} has no class {attribute}. {hint}")
    return getattr(module, attribute)


def _imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and lacks one of its own imports.
        raise UserError(
            f"The environment's module {name} is not on Python's path. {_FORMS}"
        ) from None


def _from_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("opd_environment", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(
            f"The environment's file {path.absolute()} does not exist. Correct environment.name."
        )
    # Last, so that the file can import its neighbours but they shadow nothing.
    sys.path.append(str(path.absolute().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
