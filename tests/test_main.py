import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from opd_jax import UserError, main
from opd_jax.models import importing, source
from tests import tiny


def run(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.slow
def test_train_then_export_from_the_command_line(pair, tmp_path):
    flags = pair.flags({"log.tensorboard": True, "eval.every": 2})
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "caches")}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    # As in a plain install.
    absent = "sys.modules.update(torch=None, tensorflow=None)"
    code = f"import sys; {absent}; from opd_jax import main; sys.exit(main.main())"
    process = run("-c", code, *flags, cwd=tmp_path, env=environment)

    assert process.returncode == 0, process.stderr
    assert process.stderr.startswith("Distilling ") and "warning" not in process.stderr.lower()
    assert all(text in process.stderr for text in ("step 2/2: loss", "before: ", "Held-out KL"))
    assert list(tmp_path.glob("caches/opd_jax/compiled/*sample_and_learn*"))
    workdir = tmp_path / "runs/demo"
    events = EventAccumulator(str(workdir))
    events.Reload()
    assert {"train/loss", "eval/kl", "rollout/lengths", "rollout/sample"} <= {
        *events.Tags()["tensors"]
    }
    assert [event.step for event in events.Tensors("train/loss")] == [1, 2]

    trained = safetensors.torch.load((workdir / "export/model.safetensors").read_bytes())
    assert main.main(["export", f"--workdir={workdir}", "--config.export.dtype", "bfloat16"]) == 0
    exported = safetensors.torch.load_file(workdir / "export/model.safetensors")
    assert all(exported[name].equal(tensor.to(torch.bfloat16)) for name, tensor in trained.items())


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.rollout.topp=0.5", "Did you mean rollout.top_p?"),
        ("--config.steps=-1", "at least 1"),
        ("--config.steps", "has no value"),
        ("--config=configs/mth.py", "Did you mean configs/math.py?"),
        ("--config=configs/math.py:colb", "Did you mean colab?"),
        ("--config=configs/demo.py:cpu", "has no presets"),
        ("--config.mesh.tensor=3", "does not match the 1 device"),
        ("--config.mesh.data=-1", "Only one mesh axis"),
        ("--config.data.source={tmp}/missing.jsonl", "No such file"),
        ("--config.data.source={tmp}/empty.jsonl", "is empty"),
        ("--config.data.source={tmp}/bare", "there is no prompt"),
        ("--config.data.source=builtin:sum", "Did you mean builtin:sums?"),
        ("--config.data.max_prompt_tokens=3", "Raise data.max_prompt_tokens"),
        ("--config.student.model={tmp}/missing", "is not a folder"),
        ("--config.student.model={tmp}", "has no config.json"),
        ("--config.teacher.model={tmp}/other --config.vocabulary.match=ids", "different vocab"),
        ("--config.objective.gamma=0.5", "objective.name=sampled"),
        ("--config.objective.name=jsd --config.objective.options.beta=1", "below 1"),
        ("--config=configs/math.py:cpu,colab", "exclude each other"),
        ("--config=configs/self_distillation.py:live,ema", "exclude each other"),
        ("--config=configs/math.py:cpu,sampld", "Did you mean sampled?"),
        ("--config.teacher.model={tmp}/bare", "has no tokenizer.json"),
        ("--config.mask.tokens=</think>", "mask.strings"),
        ("--workdir={tmp}/empty.jsonl", "as a workdir"),
        ("export", "holds no checkpoint"),
    ],
)
def test_a_mistake_exits_with_2_before_weights_are_read(
    pair, tmp_path, argument, message, capsys, monkeypatch
):
    monkeypatch.setattr(importing, "load", lambda *_, **__: pytest.fail("it read weights"))
    (tmp_path / "empty.jsonl").write_text("\n")
    swapped = [tiny.MERGES[1], tiny.MERGES[0], *tiny.MERGES[2:]]
    tiny.save_model(
        tmp_path / "other", tiny.make_model("llama"), tiny.make_tokenizer(merges=swapped)
    )
    tiny.make_model().save_pretrained(tmp_path / "bare")

    flags = argument.format(tmp=tmp_path).split()
    code = main.main([*pair.flags(), f"--workdir={tmp_path}/run", *flags])

    assert code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("part", "export", "flag"),
    [
        ("", "export", ""),
        ("checkpoints", "export", ""),
        ("checkpoints/2", "export_2", " --step=2"),
        ("checkpoints_best/2/default", "export_2", " --step=2"),
    ],
)
def test_a_checkpoint_given_as_a_model_points_to_export(pair, tmp_path, part, export, flag):
    workdir = tmp_path / "run"
    (workdir / part).mkdir(parents=True)
    (workdir / "config.json").write_text('{"format_version": 2, "config": {}}')
    with pytest.raises(UserError) as refusal:
        source.open_model(str(workdir / part))
    assert f"Give {workdir / export}," in str(refusal.value)
    assert f"`opd export --workdir={workdir}{flag}`" in str(refusal.value)
    # Another library's checkpoints may well be models.
    source.open_model(str(shutil.copytree(pair.student, workdir / "checkpoints/theirs")))


def test_an_unknown_hub_model_gives_no_traceback(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    process = run(
        "-m", "opd_jax.main", "--config.student.model=no/such", cwd=tmp_path, env=environment
    )
    assert process.returncode == 2
    assert "no/such is not a local folder" in process.stderr
    assert "Traceback" not in process.stderr


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, opd_jax; opd_jax.load_config(); print(*sys.modules)"
    loaded = set(run("-c", code, check=True).stdout.split())
    assert "opd_jax" in loaded
    assert not loaded & {"jax", "tensorflow", "torch", "transformers"}
