"""Stages against plain runs that were chained by hand."""

import json
import re
import shutil
import signal
import subprocess
import sys

import jax
import pytest

import opd_jax
from opd_jax import main, storage
from opd_jax.training import loop
from opd_jax.training.stages import commands
from opd_jax.training.trainer import Trainer
from opd_jax.workdir import ledger, lock
from tests import tiny
from tests.hosts import clusters
from tests.hosts.test_hosts import without_timings
from tests.planning.test_plan import needs_compiler
from tests.training.test_kills import wait_until
from tests.training.test_resume import contents
from tests.workdir.test_buckets import bucket  # noqa: F401

# Their order is not the alphabet's.
STAGES = {
    "checkpoint.every": 1,
    "stages.warm.order": 1,
    "stages.warm.steps": 1,
    "stages.final.order": 2,
    "stages.final.student.model": "stage:warm",
    "stages.final.seed": 5,
}
MORE = {"stages.more.order": 3, "stages.more.student.model": "stage:final"}


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture(scope="module")
def resumed(pair, tmp_path_factory):
    """Interrupted in its second stage. Gives the workdir, the result and what each step saw."""
    workdir, seen, take_step = tmp_path_factory.mktemp("staged"), [], Trainer.step

    def crash_once(self, step, *more):
        seen.append((step, sum(array.nbytes for array in jax.live_arrays())))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return take_step(self, step, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", crash_once)
        with pytest.raises(KeyboardInterrupt):
            opd_jax.train(pair.config(STAGES), workdir)
        assert not (workdir / "export").exists()
        return workdir, opd_jax.train(pair.config(STAGES), workdir), seen


@pytest.fixture(scope="module")
def by_hand(pair, resumed, tmp_path_factory):
    changes = {"student.model": str(resumed[0] / "stages/warm/export"), "seed": 5}
    return opd_jax.train(pair.config(changes), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def finished(resumed, tmp_path):
    return shutil.copytree(resumed[0], tmp_path / "moved")


def test_an_interrupted_second_stage_ends_as_a_plain_run_from_the_firsts_export(resumed, by_hand):
    workdir, result, seen = resumed
    assert [step for step, _ in seen] == [1, 1, 2, 2]
    assert result.export_path == workdir / "export"
    assert contents(result.export_path) == contents(by_hand.export_path)
    assert without_timings(result.metrics) == without_timings(by_hand.metrics)
    assert [(name, len(own.metrics)) for name, own in result.stages.items()] == [
        ("warm", 1),
        ("final", 2),
    ]
    assert contents(result.stages["warm"].export_path) != contents(result.export_path)


def test_no_weights_are_held_twice(resumed):
    workdir, _, ((_, first_stage), (_, second_stage), *_) = resumed
    assert second_stage <= first_stage
    weights = "export/model.safetensors"
    assert (workdir / weights).samefile(workdir / "stages/final" / weights)


def test_finished_stages_are_skipped_wherever_their_files_have_moved(
    pair, resumed, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "session", raising(AssertionError("A stage ran again.")))
    moved = {"data.source": str(shutil.copy(pair.data, tmp_path / "moved.jsonl"))}
    result = opd_jax.train(pair.config(STAGES | moved), finished)
    assert contents(finished) == contents(resumed[0])
    assert (result.metrics, result.export_path) == (resumed[1].metrics, finished / "export")

    shutil.rmtree(finished / "stages")
    opd_jax.train(pair.config(STAGES), finished)
    assert contents(finished / "export") == contents(resumed[0] / "export")


def test_an_export_that_was_cut_short_is_completed(pair, resumed, finished, monkeypatch):
    shutil.rmtree(finished / "export")
    copy_file = storage.copy

    def crash_at_the_tokenizer(source, target):
        if source.name == "tokenizer.json":
            raise KeyboardInterrupt
        return copy_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "copy", crash_at_the_tokenizer)
        opd_jax.train(pair.config(STAGES), finished)
    assert not (finished / "export/config.json").exists()
    opd_jax.train(pair.config(STAGES), finished)
    assert contents(finished) == contents(resumed[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"optimizer.learning_rate": 0.5},
            "add: .*stages.final.optimizer.learning_rate=0.001",
        ),
        ({"stages.warm.steps": 2}, "stage warm: steps was 1 and is now 2, but the stage final"),
        ({"stages.warm.export.dtype": "bfloat16"}, "but the stage final has begun"),
        ({"steps": 1}, "stage final: .*steps was 2 and is now 1"),
        ({"stages.warm.data.source": "builtin:sums"}, "stage warm: .*the prompts differ"),
        ({"stages.final.student.model": "x"}, "student.model was stage:warm and is now x"),
        # A stage that has left the config still rests on what it took.
        ({"stages.final": None, "stages.warm.steps": 2}, "but the stage final has begun"),
    ],
)
def test_a_change_to_what_has_run_is_refused(pair, resumed, finished, changes, message):
    with pytest.raises(opd_jax.UserError, match=message):
        opd_jax.train(pair.config(STAGES | changes), finished)
    assert contents(finished) == contents(resumed[0])


def test_a_workdir_is_staged_or_plain_and_has_one_run(pair, by_hand, finished):
    with pytest.raises(opd_jax.UserError, match="holds a run in stages"):
        opd_jax.train(pair.config(), finished)
    with pytest.raises(opd_jax.UserError, match="holds a run without stages"):
        opd_jax.train(pair.config(STAGES), by_hand.export_path.parent)
    with lock.held(finished), pytest.raises(opd_jax.UserError, match="still working"):
        opd_jax.train(pair.config(STAGES), finished)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("teacher.model", "./absent", "is not a folder"),
        ("data.source", "absent.jsonl", "absent.jsonl"),
        ("objective.options.beta", 0.1, "beta"),
        ("checkpoint.best", "eval/kl", "does not evaluate"),
    ],
)
def test_a_mistake_in_a_later_stage_is_told_before_the_first_starts(
    pair, tmp_path, key, value, message
):
    with pytest.raises(opd_jax.UserError, match=f"In the stage final: .*{re.escape(message)}"):
        opd_jax.train(pair.config(STAGES | {f"stages.final.{key}": value}), tmp_path)
    assert not contents(tmp_path)


def test_other_commands_find_a_stages_config_and_folder(pair, resumed, by_hand):
    workdir, config = resumed[0], pair.config(STAGES)
    assert list(commands.stage_folders(workdir).items()) == [
        (name, workdir / "stages" / name) for name in ("warm", "final")
    ]
    assert commands.stage_folders(by_hand.export_path.parent) == {}
    before, after = commands.stage_config(config), commands.stage_config(config, "final", workdir)
    assert (before.seed, before.student.model, len(before.stages)) == (5, str(pair.student), 0)
    assert after.student.model == str(workdir / "stages/warm/export")


def test_in_a_bucket_an_export_moves_and_moves_back(bucket):  # noqa: F811
    def files():
        stored = bucket.objects.items()
        return {
            name: content for name, (content, _) in stored if "export/" in name and "/." not in name
        }

    for stage, names in {"a": ("config.json", "inner/old"), "b": ("config.json", "new")}.items():
        for name in names:
            bucket.put(f"run/stages/{stage}/export/{name}", stage.encode())
    bucket.put("run/export/README.md", b"a user's")
    before, book = files(), ledger.Ledger(storage.locate("gs://bucket/run"))
    for stage in ("a", "b"):
        book.publish(stage)
        assert files() == {
            name.replace(f"stages/{stage}/", ""): content for name, content in before.items()
        }


@pytest.mark.slow
def test_the_last_stage_goes_on_and_a_new_one_follows(pair, finished, tmp_path, capsys):
    (finished / "export/README.md").write_text("a model card")
    longer = STAGES | {"stages.final.steps": 3}
    assert len(opd_jax.train(pair.config(longer), finished).metrics) == 3
    kept = contents(finished / "stages")
    result = opd_jax.train(pair.config(longer | MORE), finished)
    assert kept.items() <= contents(finished / "stages").items()

    model = finished / "stages/warm/export"
    for name, changes in {"final": {"seed": 5, "steps": 3}, "more": {}}.items():
        config = pair.config(changes | {"student.model": str(model)})
        model = opd_jax.train(config, tmp_path / name).export_path
    assert (result.export_path / "README.md").read_text() == "a model card"
    assert contents(result.export_path, "[!R]*") == contents(model)

    flags = [*pair.flags(longer | MORE), f"--workdir={finished}"]
    assert main.main(["export", *flags, "--config.export.dtype=bfloat16"]) == 0
    assert json.loads((finished / "export/config.json").read_text())["dtype"] == "bfloat16"
    problems = tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "why", "answer": 1}])
    scoring = [f"--config.eval.sources={problems}", "--config.student.model=stage:warm"]
    assert main.main(["eval", *flags, *scoring]) == 0
    assert f"Evaluating {finished / 'stages/warm/export'}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_run_that_is_killed_in_its_second_stage_resumes_exactly(pair, tmp_path, hosts):
    def start(name):
        flags = pair.flags(STAGES | {"steps": 16})
        arguments = ["-c", clusters.MAIN, *flags, f"--workdir={tmp_path / name}"]
        return clusters.started(arguments, hosts, devices=1)

    for sent, code in [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]:
        with start("killed") as group:
            wait_until(group[0], lambda said: said.partition("Stage 2")[2].count(": loss") >= 2)
            group[-1].send_signal(sent)
            for host in group if sent == signal.SIGTERM else group[-1:]:
                host.ends_with(code)
    assert not (tmp_path / "killed/export").exists()
    for name in ("unbroken", "killed"):
        with start(name) as group:
            for host in group:
                host.ends_with(0)
    assert "warm has already finished" in group[0].said and "Resuming" in group[0].said
    for pattern in ("export/*", "stages/*/export/*", "stages/*/rollouts/*"):
        killed, unbroken = (contents(tmp_path / name, pattern) for name in ("killed", "unbroken"))
        assert killed == unbroken != {}


@pytest.mark.slow
def test_all_four_stages_pass_their_outputs_on(pair, tmp_path, capsys):
    changes = {
        "student.model": str(pair.student),
        "teacher.model": str(pair.teacher),
        "objective.k": 8,
        "log.tensorboard": False,
        "log.rollouts_every": 1,
        # Its stray bytes take three tokens each once they are text.
        "stages.sft.rollout.max_new_tokens": 80,
        # A random model is never right.
        "eval.grader": lambda attempt: len(attempt.response) % 2 == 0,
    }
    result = opd_jax.train(opd_jax.load_config("configs/stages.py:cpu", changes), tmp_path)
    adapt, write, sft, distil = result.stages.values()

    def revisions(name):
        return json.loads((tmp_path / "stages" / name / "config.json").read_text())[
            "model_revisions"
        ]

    def revision(folder):
        return tiny.source.open_model(str(folder)).revision()

    assert revisions("adapt")["student"] == revision(pair.teacher)
    assert revision(adapt.export_path) in (tmp_path / "stages/write/write/record.json").read_text()
    written = {row["response"] for row in tiny.read_jsonl(write.path)}
    trained_on = tiny.read_jsonl(tmp_path / "stages/sft/rollouts/1.jsonl")
    assert set() < {row["response"].removesuffix("<|im_end|>") for row in trained_on} <= written
    assert "warning" not in capsys.readouterr().err
    assert revisions("distil") == {
        "student": revision(sft.export_path),
        "teacher": revision(adapt.export_path),
    }
    assert distil.export_path == result.export_path and adapt.adapter_path.is_dir()

    again = opd_jax.load_config("configs/stages.py:cpu", changes | {"stages.write.steps": 9})
    assert opd_jax.train(again, tmp_path) == result
    again.stages.write.write.max_problems = 20
    refusal = "was 16 and is now 20, but the stage sft has.*stages.write.write.max_problems=16"
    with pytest.raises(opd_jax.UserError, match=refusal):
        opd_jax.train(again, tmp_path)


@pytest.mark.slow
@needs_compiler
def test_plan_has_every_stage_and_leads_with_the_worst(pair, tmp_path):
    offline = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.call([*offline, "true"]):
        pytest.skip("cannot make a network namespace")
    changes = STAGES | {
        "data.max_prompt_tokens": 32,
        "stages.warm.rollout.max_new_tokens": 256,
        "stages.final.teacher.model": str(pair.student),
        "stages.data.order": 3,
        "stages.data.command": "write",
    }
    arguments = ["plan", "--topology=v5e-1", *pair.flags(changes), f"--workdir={tmp_path}"]
    command = [*offline, "env", "-u", "XLA_FLAGS", sys.executable, "-c", clusters.MAIN, *arguments]
    printed = subprocess.check_output(command, cwd=clusters.ROOT, text=True)
    plan = json.loads((tmp_path / "plan.json").read_text())
    warm, final, data = plan["stages"].values()
    assert plan["fits"] and plan["stage"] == "warm" and data["note"] in printed
    assert plan["hbm_bytes_per_chip"] > plan["bytes_per_chip"] == warm["bytes_per_chip"]
    assert warm["bytes_per_chip"] > final["bytes_per_chip"]
    assert "--config.stages.final.mesh.fsdp=1" in printed
