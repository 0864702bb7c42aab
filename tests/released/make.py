"""This made workdirs.tar.xz, with the code of the release. The archive is never to be made again.

    mkdir /tmp/release && git archive 1cd09f5 | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/released/make.py

Every path is relative, so the tests run in the folder that they unpack it to. `NAME.json` holds a
workdir's overrides, and under `next` what the release gave when it went on with `more`.
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import opd_jax
from tests import tiny

ARCHIVE = Path(__file__).resolve().with_name("workdirs.tar.xz")
PAIR = tiny.Pair(Path("student"), Path("teacher"), Path("data.jsonl"))
SMALL = {"rollout.prompts": 2, "rollout.group_size": 2, "checkpoint.keep": 1}
SCORED = {"eval.every": 2, "eval.sources": "test.jsonl", "eval.samples": 2}
UNFILTERED = {"write.drop_wrong": False, "write.drop_unfinished": False}
STAGES = {
    "stages.write.order": 1,
    "stages.write.command": "write",
    "stages.sft.order": 2,
    "stages.sft.data.source": "stage:write",
    "stages.sft.objective.name": "sft",
    "stages.sft.responses.writer": "data",
    "stages.sft.rollout.group_size": 1,
    "stages.distil.order": 3,
    "stages.distil.student.model": "stage:sft",
    "stages.distil.eval.every": 2,
}
AVERAGE = {"teacher.model": "", "teacher.weights": "ema", "teacher.ema_decay": 0.5}
RUNS = {
    "plain": (SCORED | {"checkpoint.best": "eval/kl"}, {"steps": 4}),
    "lora": ({"lora.rank": 2}, {"steps": 4}),
    "average": (AVERAGE | {"teacher.system_prompt": "Be brief."}, {"steps": 4}),
    "stages": (STAGES | UNFILTERED, {"stages.distil.steps": 4}),
    "eval": (SCORED, {}),
    "write": (UNFILTERED | {"write.max_problems": 4}, {"write.max_problems": 6}),
}
# The release ended these with exit code 0. They are kept for the report.
LONG = {"eval.every": 2, "eval.samples": 2, "rollout.max_new_tokens": 64, "rollout.prompts": 3}
BROKEN = {
    "diverged": LONG | {"optimizer.learning_rate": 1e30, "steps": 1},
    "stuck": LONG | {"teacher.model": "nan_teacher"},
}


def run(name, overrides, workdir):
    config = opd_jax.load_config(overrides=overrides)
    if name == "write":
        return tiny.read_jsonl(opd_jax.write_responses(config, workdir).path)
    return (opd_jax.evaluate if name == "eval" else opd_jax.train)(config, workdir).metrics


def make_inputs():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    for seed, folder in enumerate((PAIR.student, PAIR.teacher)):
        model = tiny.make_model(seed=seed, **shape)
        model.generation_config.eos_token_id = tiny.STOP_IDS
        tiny.save_model(folder, model)
    model.model.norm.weight.data[0] = float("nan")
    tiny.save_model("nan_teacher", model)
    tiny.write_jsonl(PAIR.data, [{"prompt": prompt} for prompt in tiny.PROMPTS])
    problems = [{"problem": f"Double {n}.", "answer": str(2 * n)} for n in range(3)]
    tiny.write_jsonl(Path("test.jsonl"), problems)


def pack(folder):
    """Orbax's note of success and the adapter's base have the folder's path, which is removed."""
    for path in (*Path().rglob("commit_success.txt"), *Path().rglob("adapter_config.json")):
        path.write_text(path.read_text().replace(f"{folder}/", ""))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(".", filter=lambda member: member.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_inputs()
        for name, (changes, more) in RUNS.items():
            overrides = PAIR.overrides(SMALL | changes)
            run(name, overrides, name)
            following = run(name, overrides | more, shutil.copytree(name, "copy"))
            shutil.rmtree("copy")
            stored = {"overrides": overrides, "more": more, "next": following}
            Path(f"{name}.json").write_text(json.dumps(stored))
        for name, changes in BROKEN.items():
            run(name, PAIR.overrides(SMALL | changes), name)
        pack(folder)
