"""What the release stored is still used. tests/released resumes these workdirs."""

import json
from pathlib import Path

import pytest

import opd_jax
from opd_jax.sampling.generator import Generator
from opd_jax.workdir import ledger, record
from tests.released.test_released import _unpacked, config  # noqa: F401


def test_stored_configs_and_ledgers_open_without_the_removed_settings():
    for name in ("plain", "stages"):
        text = Path(name, "config.json").read_text()
        assert "length_buckets" in text and "share_prompts" in text
    stored = json.loads(Path("plain/config.json").read_text())["config"]["train"]
    kept = record.read(Path("plain")).settings.as_plain_data()["train"]
    assert stored.items() > kept.items()
    assert list(ledger.read(Path("stages")).begun) == ["write", "sft", "distil"]


def test_a_released_evaluation_is_not_sampled_again(monkeypatch):
    monkeypatch.setattr(Generator, "queue", lambda *_: pytest.fail("It sampled again."))
    assert opd_jax.evaluate(config("eval"), "eval").path.resolve() == Path("eval/eval/0").resolve()
