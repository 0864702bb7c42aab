"""Every device program of a run is compiled, cached and started here."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding

from opd_jax import hosts, sharding, storage
from opd_jax.ops.backends import Backend

_log = logging.getLogger(__name__)

_compiled: dict[tuple[Hashable, ...], jax.stages.Compiled] = {}
_keepers: list[object] = []


class Spec(Protocol):
    """A spec is frozen and hashable, and holds all that a traced function needs beside arrays."""

    @property
    def backend(self) -> Backend: ...


class Program(NamedTuple):
    """This is `function(spec, *arguments)` on a mesh, compiled once for each shape.

    Arguments that are not on the mesh yet are replicated, and so are the results. To lower or
    compile it, shapes may stand for any of the arguments.
    """

    function: Callable[..., Any]
    spec: Spec
    mesh: Mesh
    arguments: tuple[Any, ...]
    # Whether it returns a pair whose first part replaces the first argument, in the same memory.
    updates_state: bool = False
    # It sees a program that has just been compiled, and may refuse it.
    check: Callable[[jax.stages.Compiled], None] | None = None
    # The results' shardings, for a program that makes such a state.
    places: Any = None

    def lower(self) -> jax.stages.Lowered:
        everywhere = sharding.replicated(self.mesh)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=x.sharding if _is_placed(x) else everywhere
            ),
            self.arguments,
        )
        # A new object each time, or JAX's own cache would outlive an edit to a user's objective.
        bound: Any = functools.partial(self.function, self.spec)
        bound.__name__ = self.function.__name__
        state = jax.tree.map(lambda x: x.sharding, shapes[0])
        jitted = jax.jit(
            bound,
            donate_argnums=(0,) * self.updates_state,
            out_shardings=(state, everywhere) if self.updates_state else self.places or everywhere,
            compiler_options=self.spec.backend.compiler_options,
        )
        with jax.set_mesh(self.mesh), self.spec.backend.tracing():
            return jitted.lower(*shapes)

    def compile(self) -> jax.stages.Compiled:
        if (key := self._key()) not in _compiled:
            compiled = hosts.interruptible(self.lower().compile)
            _return_freed_memory()
            if self.check:
                self.check(compiled)
            _compiled[key] = compiled
        return _compiled[key]

    def start(self) -> Any:
        """Returns the results on the devices, perhaps before they are computed."""
        key = self._key()
        if self.updates_state and key not in _compiled and any(k[:3] == key[:3] for k in _compiled):
            _log.info("Compiling again, for prompts or responses of another length.")
        return self.compile()(*self.placed_arguments())

    def placed_arguments(self) -> tuple[Any, ...]:
        return jax.tree.map(
            lambda x: x if _is_placed(x) else sharding.replicate(x, self.mesh), self.arguments
        )

    def run(self) -> Any:
        """Waits for the results, and returns them on the host."""
        return hosts.interruptible(lambda: to_host(self.start()))

    def _key(self) -> tuple[Hashable, ...]:
        leaves, structure = jax.tree.flatten(self.arguments)
        return self.function, self.spec, self.mesh, structure, *((x.shape, x.dtype) for x in leaves)


def _is_placed(array: Any) -> bool:
    return isinstance(getattr(array, "sharding", None), NamedSharding)


def to_host(tree: Any) -> Any:
    """Copies arrays to the host. On a CPU, a view would keep the device's array alive."""
    return jax.tree.map(np.array, jax.device_get(tree))


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Drops the compiled programs, which hold host memory, when the outermost of these ends.

    Every command runs inside one. Many short runs inside another share their programs.
    """
    _keepers.append(object())
    try:
        yield
    finally:
        _keepers.pop()
        if not _keepers:
            _compiled.clear()


def use_persistent_cache() -> None:
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only process 0 finds its programs there, and a CPU program that was loaded can order its
        # collectives differently from one that was just compiled, which aborts the job.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif (chosen := jax.config.jax_compilation_cache_dir) is not None:  # type: ignore[attr-defined]
        storage.locate(chosen)  # For a bucket, this sets up the client that JAX will use.
    elif jax.process_count() == 1 or jax.default_backend() == "tpu":
        # GPU hosts tune their kernels together, and would wait for one that had the program cached.
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        compilation_cache.set_cache_dir(str(caches / "opd_jax" / "compiled"))
        compilation_cache.reset_cache()  # An earlier compilation may have settled on no cache.


def _return_freed_memory() -> None:
    """glibc keeps what the compiler's threads have freed, most of a gigabyte, from the step."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
