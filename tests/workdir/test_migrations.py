"""What the release stored is still used. tests/released resumes these workdirs."""

import json
import math
import shutil
from pathlib import Path

import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.evaluation import folder
from opd_jax.sampling.generator import Generator
from opd_jax.setup.task_set import TaskSet
from opd_jax.workdir import ledger, record
from tests import tiny
from tests.released.test_released import _unpacked, config  # noqa: F401


def test_stored_configs_and_ledgers_open_without_the_removed_settings():
    for name in ("plain", "stages"):
        text = Path(name, "config.json").read_text()
        assert "length_buckets" in text and "share_prompts" in text
    stored = json.loads(Path("plain/config.json").read_text())["config"]["train"]
    kept = record.read(Path("plain")).settings.as_plain_data()["train"]
    assert stored.items() > kept.items()
    assert list(ledger.read(Path("stages")).begun) == ["write", "sft", "distil"]


def test_a_run_opens_whose_functions_the_release_stored_as_their_fields():
    path = Path("plain/config.json")
    stored = json.loads(path.read_text())
    stored["config"]["eval"]["grader"] = {"tolerance": 0.1}
    stored["config"]["objective"]["name"] = {}
    path.write_text(json.dumps(stored))
    settings = record.read(Path("plain")).settings
    assert settings.eval.grader == settings.objective.name == "custom:function"


def test_answers_that_the_release_saved_are_not_sampled_again(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Generator, "queue", interrupt)
    # The release recognised a model by another checksum, so its folder gets today's digest.
    with pytest.raises(KeyboardInterrupt):
        opd_jax.evaluate(config("eval"), "eval")
    released, (new,) = Path("eval/eval/0"), Path("eval/eval").glob("student-*")
    before = folder.read_record(released)["metrics"]
    tiny.edit_json(released / folder.RECORD, digest=folder.read_record(new)["digest"])
    shutil.rmtree(new)

    monkeypatch.setattr(Generator, "queue", lambda *_: pytest.fail("It sampled again."))
    metrics = opd_jax.evaluate(config("eval"), "eval").metrics
    assert metrics["eval/test/length"] == before["eval/test/length"]
    assert math.isnan(metrics["eval/decode_steps"])


def test_a_run_keeps_the_prompts_that_its_seed_held_out(pair, tmp_path):
    def set_up(changes, saved=None):
        config = pair.config({"seed": 3, "eval.every": 1} | changes)
        return TaskSet(validation.resolve(config), saved)

    began = set_up({"data.holdout_seed": 3})
    assert began.first.data.heldout != set_up({}).first.data.heldout
    record.write(tmp_path, began.record())
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["config"]["data"]["holdout_seed"], stored["holdout_seed"], stored["heldout"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    for _ in range(2):  # A resume writes the record again.
        resumed = set_up({}, saved := record.read(tmp_path))
        record.require_same_run(tmp_path, saved, resumed.record())
        assert resumed.first.data.heldout == began.first.data.heldout
        record.write(tmp_path, resumed.record())
