"""The tests of a module share compiled programs, since most of their time would go into tracing.

A kept program would hide a patch of traced code, and one traced under a patch would carry it into
later tests. So while `monkeypatch` has changed anything but the host's own code, every run traces
anew, as it does for a user. The same goes for a module that imports `mock`, and for a test marked
`own_programs`: one that counts compilations, or changes traced code in any other way.
"""

import functools
import inspect

import pytest

from opd_jax import compiling

# No traced function calls into these.
_PACKAGES = ("data", "reporting", "setup", "storage", "tracking", "training", "workdir")
_CLASSES = ("evaluation.responses.Responder", "sampling.generator.Generator")
_ON_THE_HOST = tuple(f"opd_jax.{name}." for name in (*_PACKAGES, *_CLASSES))
_setattr = pytest.MonkeyPatch.setattr


def _start_afresh(patch, keep):
    _setattr(patch, compiling, "_compiled", {})
    _setattr(patch, compiling, "_keepers", [object()] * keep)


def _is_on_the_host(target):
    name = target if isinstance(target, str) else getattr(inspect.getmodule(target), "__name__", "")
    if inspect.isclass(target):
        name += f".{target.__name__}"
    return f"{name}.".startswith(_ON_THE_HOST)


def _setting_programs_aside(change):
    @functools.wraps(change)
    def changed(patch, target, *arguments, **options):
        if not _is_on_the_host(target):
            _start_afresh(patch, keep=False)  # Undone together with the change.
        return change(patch, target, *arguments, **options)

    return changed


@pytest.fixture(scope="module", autouse=True)
def _programs_of_the_module(request):
    with pytest.MonkeyPatch.context() as patch:
        _start_afresh(patch, keep="mock" not in vars(request.module))
        for name in ("setattr", "delattr", "setitem", "delitem"):
            change = _setting_programs_aside(getattr(pytest.MonkeyPatch, name))
            _setattr(patch, pytest.MonkeyPatch, name, change)
        yield


@pytest.fixture(autouse=True)
def _programs_of_the_test(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("own_programs"):
            _start_afresh(patch, keep=False)
        yield
