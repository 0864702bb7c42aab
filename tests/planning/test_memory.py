import types

import jax.numpy as jnp
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.models import source
from opd_jax.planning import layout, memory
from tests.step import stepping


@pytest.fixture
def require_fit(monkeypatch):
    def check(spec, platform, gigabytes, count=1, **overrides):
        device = types.SimpleNamespace(
            platform=platform,
            device_kind=platform,
            memory_stats=lambda: {"bytes_limit": gigabytes * 1e9},
        )
        memory.require_fit(
            validation.resolve(opd_jax.load_config(spec, overrides)), [device] * count
        )

    monkeypatch.setattr(source.hub, "download", lambda *_: pytest.fail("it downloaded"))
    return check


@pytest.mark.parametrize(
    ("platform", "gigabytes", "preset"),
    [("cpu", 24, "cpu"), ("tpu", 16, "colab"), ("gpu", 6, "cpu")],
)
def test_a_small_machine_is_told_which_preset_fits(require_fit, platform, gigabytes, preset):
    with pytest.raises(
        opd_jax.UserError, match=f"too small.*--config=configs/math.py:{preset} fits"
    ):
        require_fit("configs/math.py", platform, gigabytes)
    require_fit(f"configs/math.py:{preset}", platform, gigabytes)


def test_the_check_passes_on_a_pod_and_can_be_turned_off(require_fit):
    require_fit("configs/math.py", "tpu", 95, count=16)
    require_fit("configs/math.py", "cpu", 1, **{"mesh.check_memory": False})
    with pytest.raises(opd_jax.UserError, match=r"\. Use smaller models"):
        require_fit("configs/math.py", "cpu", 1)


def test_the_colab_preset_leaves_room_on_a_t4():
    t4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5")
    settings = validation.resolve(opd_jax.load_config("configs/math.py:colab"))
    job = layout.job_on([t4], settings, settings.data.max_prompt_tokens, bytes_per_device=14.4e9)
    assert layout.is_likely_to_fit(layout.choose(settings, job), job)


def test_long_prompts_count():
    settings = validation.resolve(opd_jax.load_config(overrides={"rollout.prompts": 16}))
    short, long = (memory.least_bytes_per_device(settings, 1, 4, tokens) for tokens in (0, 2048))
    # The MLP's two projections alone: the one prompt of a pack, 30 layers, 1,536 wide, in float32.
    assert long - short > 2048 * 30 * 2 * 1536 * 4
    # The weights and Adam's two means, and the keys and values of all 16 prompts.
    assert long > 3 * 134e6 * 4 + 16 * 2048 * 30 * 2 * 3 * 64 * 4


def test_the_estimate_is_below_the_compilers_account_which_has_the_last_word(pair, monkeypatch):
    with stepping.running(pair.config()) as run:
        task, account = run.task, run.compiled().memory_analysis()
    needed = account.argument_size_in_bytes + account.temp_size_in_bytes
    estimate = memory.least_bytes_per_device(task.settings, 1, 4, task.data.longest[0])
    assert needed / 10 < estimate < needed
    monkeypatch.setattr(memory.chips, "bytes_per_device", lambda _: needed - 1)
    with pytest.raises(opd_jax.UserError, match="too small"), stepping.running(pair.config()):
        pass


def test_running_out_of_memory_names_the_settings_to_lower():
    with pytest.raises(opd_jax.UserError, match=r"rollout\.slots"), memory.explaining_exhaustion():
        jnp.zeros((2**30, 2**18)).block_until_ready()
