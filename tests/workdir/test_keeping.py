"""No command destroys what opd_jax did not write, or cannot make again."""

import contextlib
import json
import random
import shutil
import types

import aiohttp
import google.auth.exceptions
import jax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch

import opd_jax
from opd_jax import keeping, main, storage
from opd_jax.commands.export import export_checkpoint
from opd_jax.config import schema
from opd_jax.models.source import WEIGHTS
from opd_jax.planning import shapes
from opd_jax.workdir import exports
from opd_jax.workdir.checkpoints import Checkpoints
from tests import tiny
from tests.commands.test_evaluate import QUESTIONS
from tests.training.test_resume import contents
from tests.workdir.test_buckets import bucket  # noqa: F401


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name in "ab":
        tiny.write_jsonl(folder / f"{name}.jsonl", QUESTIONS[:3])
    own = {"eval.sources": str(folder / "a.jsonl"), "eval.grader": lambda _: True}
    return own | {"eval.every": 2, "checkpoint.every": 1, "checkpoint.best": "eval/kl"}


@pytest.fixture(scope="module")
def original(pair, run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("original")
    opd_jax.train(pair.config(run), workdir)
    assert not (workdir / "set_aside").exists()
    return workdir


@pytest.fixture
def workdir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def set_aside(workdir, name):
    return [path.read_bytes() for path in sorted(workdir.glob(f"set_aside/*/{name}"))]


def test_another_evaluation_does_not_cost_the_best_weights(pair, run, original, workdir, capsys):
    opd_jax.train(pair.config(run | {"eval.samples": 1}), workdir)
    assert contents(workdir, "*_best/**/*") == contents(original, "*_best/**/*")

    opd_jax.train(pair.config(run | {"eval.samples": 1, "steps": 3}), workdir)
    for name, content in contents(original, "*_best/**/[!.]*").items():
        assert set_aside(workdir, name) == [content]
    assert f"Set aside in {workdir / 'set_aside'}" in capsys.readouterr().err


def test_an_export_does_not_give_way_to_an_earlier_step(original, workdir):
    shutil.rmtree(workdir / "checkpoints/2/default")
    with pytest.raises(opd_jax.UserError, match=r"Step 1 is the latest .* move that folder away"):
        export_checkpoint(workdir)
    assert contents(workdir, "export/*") == contents(original, "export/*")
    shutil.rmtree(workdir / "export")
    assert (export_checkpoint(workdir) / "model.safetensors").exists()


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_export_needs_the_base_only_for_adapters(pair, tmp_path, monkeypatch, rank):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    base, workdir = shutil.copytree(pair.student, tmp_path / "postgres/base"), tmp_path / "run"
    opd_jax.train(pair.config({"student.model": str(base), "lora.rank": rank}), workdir)
    assert "postgres" not in (workdir / "config.json").read_text()
    expected = contents(workdir, "export/*")

    def exported():
        shutil.rmtree(workdir / "export", ignore_errors=True)
        return contents(export_checkpoint(workdir).parent, "export/*")

    assert exported() == expected
    tiny.edit_json(
        base / "config.json", rope_parameters={"rope_theta": 5.0, "rope_type": "default"}
    )
    if rank:
        with pytest.raises(opd_jax.UserError, match="Put the earlier model back"):
            exported()
    else:
        assert exported() == expected
        shutil.rmtree(base)
        assert exported() == expected


def test_an_export_is_known_by_its_weights_and_not_by_its_step(pair, tmp_path):
    changes = {"optimizer.schedule": "linear", "checkpoint.every": 1}
    first = (opd_jax.train(pair.config(changes), tmp_path).export_path / WEIGHTS).read_bytes()
    shutil.rmtree(tmp_path / "checkpoints/2/default")
    opd_jax.train(pair.config(changes | {"steps": 3}), tmp_path)
    assert set_aside(tmp_path, f"export/{WEIGHTS}") == [first]


def test_a_failed_starts_student_leaves_no_file_behind(pair, tmp_path):
    for name, files in {"a": ("config.json", "added_tokens.json"), "b": ("config.json",)}.items():
        (folder := tmp_path / name).mkdir()
        for file in files:
            (folder / file).write_text('{"model_type": "qwen2"}')
        student = types.SimpleNamespace(
            source=tiny.source.open_model(str(folder)), architecture=shapes.QWEN_7B
        )
        exports.keep_student_files(student, tmp_path)
    assert [path.name for path in tmp_path.glob("student_files/[!.]*")] == ["config.json"]


def test_checkpoints_may_be_links_to_another_disk(pair, run, workdir, tmp_path):
    for name, place in {"checkpoints": "scratch", "checkpoints/2": "backup"}.items():
        (workdir / name).symlink_to((workdir / name).rename(tmp_path / place))
    for step in (1, 2):
        (workdir / f"checkpoints/{step}/notes.txt").write_text(f"on {step}")
    backup = contents(tmp_path / "backup")
    opd_jax.train(pair.config(run | {"steps": 3, "checkpoint.keep": 1}), workdir)
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == ["3"]
    assert set_aside(workdir, "checkpoints/1/notes.txt") == [b"on 1"]
    assert contents(tmp_path / "backup") == backup


def test_write_and_eval_record_no_secret(pair, run, tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    model = str(shutil.copytree(pair.student, tmp_path / "postgres"))
    # More are to be held out than there are, which is no matter to `write`.
    changes = {"student.model": model, "teacher.model": model, "data.holdout": 16}
    config = pair.config(run | changes | {"rollout.max_new_tokens": 48, "eval.grader": None})
    assert opd_jax.write_responses(config, tmp_path / "run").metrics["write/problems"] == 12
    opd_jax.evaluate(config, tmp_path / "run")
    assert not [name for name, text in contents(tmp_path / "run").items() if b"postgres" in text]


def test_a_users_files_and_edits_stay_where_they_are(pair, run, workdir):
    for name in ("export/model-q4.safetensors", "eval/2024.jsonl", "checkpoints/7"):
        (workdir / name).write_text("mine")
    tiny.edit_json(workdir / "export/generation_config.json", temperature=0.3)
    before = contents(workdir)
    opd_jax.train(pair.config(run), workdir)
    assert contents(workdir) == before


def test_other_sources_do_not_cost_the_last_answers(pair, run, original, workdir):
    opd_jax.train(
        pair.config(run | {"eval.sources": run["eval.sources"].replace("a.j", "b.j")}), workdir
    )
    assert set_aside(workdir, "eval/2/a.jsonl") == [(original / "eval/2/a.jsonl").read_bytes()]


def test_starting_again_does_not_cost_the_logs(pair, run, original, workdir):
    for name in ("export", "checkpoints"):
        shutil.rmtree(workdir / name)
    opd_jax.train(pair.config(run | {"steps": 1}), workdir)
    for name in ("metrics.jsonl", "rollouts/2.jsonl", "eval/2/a.jsonl"):
        assert set_aside(workdir, name) == [(original / name).read_bytes()]


def test_corrected_responses_outlive_more_writing(pair, tmp_path):
    changes = {"write.max_problems": 3, "rollout.max_new_tokens": 48}
    path = opd_jax.write_responses(pair.config(changes), tmp_path).path
    opd_jax.write_responses(pair.config(changes | {"write.max_problems": 6}), tmp_path)
    assert not (tmp_path / "set_aside").exists()
    path.write_text("corrected")
    opd_jax.write_responses(pair.config(changes | {"write.max_problems": 9}), tmp_path)
    assert set_aside(tmp_path, path.name) == [b"corrected"] and tiny.read_jsonl(path)


@pytest.mark.parametrize(
    "error",
    [
        aiohttp.ClientError("not found"),
        google.auth.exceptions.RefreshError("expired"),
        ValueError("UNAVAILABLE: retries exhausted"),
        RuntimeError("unheard of"),
    ],
    ids=repr,
)
def test_a_checkpoint_out_of_reach_is_not_damaged(pair, run, workdir, monkeypatch, error):
    def failing(*_, **__):
        raise error

    before = contents(workdir)
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", failing)
    with pytest.raises(type(error)) as raised:
        opd_jax.train(pair.config(run), workdir)
    assert raised.value is error and contents(workdir) == before


@pytest.mark.parametrize("harm", ["remove", "halve", "garble"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_harm_to_any_of_its_files_is_damage_or_harmless(original, workdir, harm):
    arrays = jax.device_put(ocp.PyTreeCheckpointer().restore(workdir / "checkpoints/2/default"))
    outcomes = set()
    for name, content in contents(original, "checkpoints/2/**/*").items():
        harmed = {"halve": content[: len(content) // 2], "garble": content[::-1]}
        (workdir / name).unlink() if harm == "remove" else (workdir / name).write_bytes(
            harmed[harm]
        )
        step, _ = Checkpoints(workdir, schema.Checkpoint()).restore_latest(arrays)
        outcomes.add(step)
        (workdir / name).write_bytes(content)
    assert 1 in outcomes


def test_in_a_bucket_too(bucket):  # noqa: F811
    workdir = storage.locate("gs://bucket/run")
    bucket.put("run/.lock", b"")
    for text in ("first", "second"):
        keeping.write(workdir / "a/b.txt", text)
    bucket.put("run/a/b.txt", b"edited")
    keeping.write(workdir / "a/b.txt", "third")
    keeping.set_aside([workdir / "a"], "it is in the way")
    found = {name: content for name, (content, _) in bucket.objects.items() if "/." not in name}
    assert found == {"run/set_aside/1/a/b.txt": b"edited", "run/set_aside/2/a/b.txt": b"third"}


PLACES = [
    *(f"export/{name}" for name in ("model-q4.safetensors", "model.safetensors", "notes/a.txt")),
    *("export/config.json", "export/tokenizer.json", "export_best/generation_config.json"),
    *("eval/3/a", "eval/2024.jsonl", "eval/2/a.jsonl", "eval/2/holdout.jsonl", "eval/4/a.jsonl"),
    *("checkpoints/2/notes.txt", "checkpoints/2.damaged/a", "checkpoints_best/2/notes.txt"),
    *("export.draft/a", "metrics.jsonl.draft", "rollouts/3.jsonl", "report.html", "alarms.jsonl"),
]


def irreplaceable(workdir):
    """Answers, responses and logged values, and exported weights."""
    found = set()
    for name, content in contents(workdir).items():
        if name.name == "metrics.jsonl":
            rows = map(json.loads, content.splitlines())
            found |= {(row["step"], *item) for row in rows for item in row.items()}
        elif name.name == WEIGHTS and not content.startswith(b"mine"):
            # The same weights may be exported again in another dtype.
            found.add(
                safetensors.torch.load(content)["model.embed_tokens.weight"]
                .bfloat16()
                .sum(0)
                .float()
                .numpy()
                .tobytes()
            )
        elif name.suffix == ".jsonl" and not content.startswith(b"mine"):
            found |= {str(row.get("response_ids")) for row in map(json.loads, content.splitlines())}
    return found


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_no_sequence_of_commands_loses_anything(pair, run, workdir, seed):
    draw, changes, mine, successes = random.Random(seed), {"steps": 2}, set(), 0
    free = {
        "eval.samples": [1, 2],
        "eval.sources": [run["eval.sources"].replace("a.j", f"{name}.j") for name in "ab"],
        "checkpoint.best": ["eval/kl", "eval/length"],
        "checkpoint.keep": [1, 2],
        "export.dtype": ["float32", "bfloat16"],
    }
    commands = [
        *[lambda: opd_jax.train(pair.config(run | changes), workdir)] * 3,
        lambda: opd_jax.evaluate(pair.config(run | changes), workdir),
        lambda: export_checkpoint(workdir, changes.get("export.dtype")),
        lambda: main.main(["report", str(workdir)]),
    ]
    for turn in range(6):
        for name in draw.sample(PLACES, 5):
            path, step = workdir / name, name.split("/")[1:2]
            is_new_checkpoint = name.startswith("checkpoints") and not path.parent.exists()
            if not (is_new_checkpoint and step[0].isdigit()):
                path.parent.mkdir(parents=True, exist_ok=True)
                mine.discard(path.exists() and path.read_bytes())
                mine.add(content := f"mine: {name} {turn}".encode())
                path.unlink(missing_ok=True)
                path.write_bytes(content)
        key = draw.choice([*free])
        changes |= {key: draw.choice(free[key]), "steps": changes["steps"] + draw.randrange(2)}
        if draw.random() < 0.2:
            shutil.rmtree(max(workdir.glob("checkpoints/?")) / "default", ignore_errors=True)

        before = irreplaceable(workdir)
        with contextlib.suppress(opd_jax.UserError):
            successes += draw.choice(commands)() != 2
        assert mine <= {*contents(workdir).values()}
        assert before <= irreplaceable(workdir)
    assert successes >= 2
