import importlib.metadata
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
# Tiny programs spend their time in LLVM. XLA's own passes, which the tests look at, still run.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    # The older emitter compiles twice as fast. Where it is gone, the flag would be fatal.
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import hypothesis
import jax
import pytest
import torch

from tests import tiny
from tests.kept_programs import _programs_of_the_module, _programs_of_the_test  # noqa: F401

# Threads only slow tiny tensors down, and the other worker needs the core.
torch.set_num_threads(1)

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _scratch_compile_cache(tmp_path_factory):
    """Keeps the tests' programs out of the user's cache, in one that all their processes share."""
    base = tmp_path_factory.getbasetemp()
    folder = os.environ.get("OPD_TEST_COMPILE_CACHE") or str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    )
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return tiny.save_pair(tmp_path_factory.mktemp("pair"))
