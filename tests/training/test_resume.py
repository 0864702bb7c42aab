import dataclasses
import json
import re
import shutil
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

import opd_jax
from opd_jax.commands.export import export_checkpoint
from opd_jax.config import validation
from opd_jax.setup.task import set_up
from opd_jax.training.trainer import Trainer
from opd_jax.workdir import lock, record
from tests import tiny

RUN = {"steps": 5, "eval.every": 2, "checkpoint.every": 2, "optimizer.warmup_steps": 3}


@pytest.fixture(scope="module")
def unbroken(pair, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    opd_jax.train(pair.config(RUN), workdir)
    return workdir


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def contents(workdir, pattern="**/*"):
    files = (path for path in workdir.glob(pattern) if path.is_file() and path.name != ".lock")
    return {path.relative_to(workdir): path.read_bytes() for path in files}


def assert_identical(expected, actual):
    wanted, got = (
        [
            {name: value for name, value in row.items() if not name.startswith("perf/")}
            for row in tiny.read_jsonl(workdir / "metrics.jsonl")
        ]
        for workdir in (expected, actual)
    )
    assert got == wanted
    assert [row["step"] for row in got] == [0, 1, 2, 3, 4, 5]
    for pattern in ("export/*", "rollouts/*", "eval/*/*"):
        assert contents(actual, pattern) == contents(expected, pattern) != {}


def test_raising_steps_continues_a_finished_run(pair, unbroken, tmp_path):
    opd_jax.train(pair.config(RUN | {"steps": 2}), tmp_path)
    result = opd_jax.train(pair.config(RUN), tmp_path)
    assert_identical(unbroken, tmp_path)
    assert result.metrics == tiny.read_jsonl(tmp_path / "metrics.jsonl")


@pytest.mark.parametrize(("crash_at", "repeated"), [(2, [1, 2, 3, 4, 5]), (5, [4, 5])])
def test_a_crashed_run_ends_as_an_unbroken_one(
    pair, unbroken, tmp_path, monkeypatch, crash_at, repeated
):
    config, started, take_step = pair.config(RUN | {"checkpoint.every": 3}), [], Trainer.step

    def crash_once(self, step, *more):
        started.append(step)
        if len(started) == crash_at:
            raise KeyboardInterrupt
        return take_step(self, step, *more)

    monkeypatch.setattr(Trainer, "step", crash_once)
    with pytest.raises(KeyboardInterrupt):
        opd_jax.train(config, tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "train/loss": 9}\n{"step": 5, "tra')
    opd_jax.train(config, tmp_path)

    assert started[crash_at:] == repeated
    assert_identical(unbroken, tmp_path)


def test_running_a_finished_run_again_changes_nothing(pair, unbroken, finished):
    opd_jax.train(pair.config(RUN), finished)
    assert contents(finished) == contents(unbroken)


def test_checkpoints_hold_the_student_and_its_moments_only(unbroken):
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["4", "5"]
    arrays = ocp.PyTreeCheckpointer().restore(unbroken / "checkpoints/5/default")
    student_size = tiny.make_model(
        "llama", vocab_size=272, tie_word_embeddings=True
    ).num_parameters()
    assert sum(array.size for array in arrays.values()) == 3 * student_size + 2
    assert {"student.layers.mlp.up_proj.weight", "adam.mu.norm.weight", "adam.count"} < set(arrays)


def test_checkpoints_by_time(pair, tmp_path):
    changes = {"checkpoint.every": 0, "checkpoint.every_minutes": 1e-9, "checkpoint.keep": 9}
    opd_jax.train(pair.config(changes | {"steps": 3}), tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"objective.k": 4}, "objective.k was 8 and is now 4"),
        ({"seed": 1}, "seed was 0"),
        ({"eval.every": 0}, "data.holdout"),
        ({"data.source": "builtin:sums"}, "the prompts differ"),
        ({"steps": 3}, "has reached step 5"),
    ],
)
def test_another_run_is_never_overwritten(pair, unbroken, finished, changes, named):
    with pytest.raises(opd_jax.UserError, match=named):
        opd_jax.train(pair.config(RUN | changes), finished)
    assert contents(finished) == contents(unbroken)


def test_a_refusal_names_the_flags_that_resume(pair, finished):
    changes = {
        "objective.name": "jsd",
        "objective.options.beta": 0.3,
        "data.source": "builtin:sums",
        "data.template": "It's {problem}",
        "mask.strings": ("a b",),
        "eval.every": 0,
    }
    with pytest.raises(opd_jax.UserError, match="To resume it, add: ") as told:
        opd_jax.train(pair.config(RUN | changes), finished)
    config = pair.config(RUN | changes | tiny.resuming(told.value))
    assert opd_jax.train(config, finished).metrics[-1]["step"] == 5


def test_a_model_may_move_but_not_change(pair, finished, tmp_path):
    teacher = shutil.copytree(pair.teacher, tmp_path / "moved")
    config = pair.config(RUN | {"teacher.model": str(teacher)})
    assert opd_jax.train(config, finished).metrics[-1]["step"] == 5

    tiny.edit_json(teacher / "generation_config.json", eos_token_id=7)
    with pytest.raises(opd_jax.UserError, match="the stop tokens were"):
        opd_jax.train(config, finished)
    tiny.make_model("qwen3", seed=9, vocab_size=288, hidden_size=48).save_pretrained(teacher)
    with pytest.raises(opd_jax.UserError, match=r"teacher\.model differs"):
        opd_jax.train(config, finished)


def test_a_finished_run_without_its_checkpoints_is_not_started_again(pair, unbroken, finished):
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(opd_jax.UserError, match="no checkpoint to continue from"):
        opd_jax.train(pair.config(RUN | {"steps": 9}), finished)
    assert contents(finished, "export/*") == contents(unbroken, "export/*")


def test_a_template_that_writes_the_date_keeps_the_first_day(pair, tmp_path):
    dated = tiny.make_tokenizer("{{ strftime_now('%Y') }}" + tiny.CHATML)
    student = tiny.save_model(tmp_path, tiny.make_model("llama"), dated)
    settings = validation.resolve(pair.config({"student.model": str(student)}))
    earlier = dataclasses.replace(set_up(settings).record(), start_date="1999-12-31")
    assert set_up(settings, earlier).data.training[0].student_ids[:4] == tuple(dated.encode("1999"))


def test_export_needs_no_teacher_and_keeps_what_users_added(unbroken, finished):
    saved = json.loads((finished / "config.json").read_text())
    saved["config"]["teacher"]["model"] = "/gone"
    tiny.edit_json(finished / "config.json", **saved)
    (finished / "export/model.safetensors").unlink()
    (finished / "export/README.md").write_text("mine")

    export_checkpoint(finished)

    expected = contents(unbroken, "export/*") | {Path("export/README.md"): b"mine"}
    assert contents(finished, "export/*") == expected


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "export/notes.txt"])
def test_someone_elses_files_are_never_overwritten(pair, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(opd_jax.UserError, match="another --workdir"):
        opd_jax.train(pair.config(), tmp_path)
    assert list(contents(tmp_path).values()) == [b'{"mine": 1}']


def test_a_live_workdir_is_refused(pair, tmp_path):
    with lock.held(tmp_path), pytest.raises(opd_jax.UserError, match="still working"):
        opd_jax.train(pair.config(), tmp_path)


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(pair, unbroken, finished, capsys):
    shutil.rmtree(finished / "checkpoints/5/default")
    opd_jax.train(pair.config(RUN), finished)
    assert re.search(r"Cannot read .*checkpoints/5: .* Using step 4", capsys.readouterr().err)
    assert (finished / "checkpoints/5.damaged").is_dir()
    assert_identical(unbroken, finished)

    for step in (4, 5):
        shutil.rmtree(finished / f"checkpoints/{step}/default")
    before = contents(finished)
    with pytest.raises(opd_jax.UserError, match=r"checkpoints/5.*; nor .*checkpoints/4"):
        opd_jax.train(pair.config(RUN), finished)
    assert contents(finished) == before


def test_the_record_names_versions_and_revisions(finished):
    saved = json.loads((finished / "config.json").read_text())
    assert (saved["format_version"], saved["config"]["objective"]["k"]) == (2, 8)
    assert {"jax", "transformers"} <= saved["versions"].keys()
    assert saved["model_revisions"]["student"] != saved["model_revisions"]["teacher"]
    tiny.edit_json(finished / "config.json", format_version=3)
    with pytest.raises(opd_jax.UserError, match="newer opd_jax"):
        record.read(finished)


def test_a_filter_that_the_run_began_without_is_refused(pair, unbroken, tmp_path):
    opd_jax.train(pair.config(RUN | {"steps": 2}), tmp_path)
    with pytest.raises(opd_jax.UserError, match="strip_instruction was False and is now True"):
        opd_jax.train(pair.config(RUN | {"data.strip_instruction": True}), tmp_path)
    opd_jax.train(pair.config(RUN), tmp_path)
    assert_identical(unbroken, tmp_path)
