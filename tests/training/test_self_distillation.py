"""The student as its own teacher, with privileged text, an anchor and adapters."""

import jax
import numpy as np
import peft
import pytest
import torch

import opd_jax
from opd_jax import sharding
from opd_jax.commands.export import export_checkpoint
from opd_jax.config import schema, validation
from opd_jax.models import lora, weights
from opd_jax.setup.task import set_up
from opd_jax.training.trainer import Trainer
from tests import reference, reference_methods, tiny

HINTED = {
    "teacher.model": "",
    "teacher.template": "{problem} Hint: {privileged}",
    "data.privileged_key": "hint",
}
ANCHORED = {"objective.anchor_share": 0.5, "objective.anchor_temperature": 0.05}
RULE = "Say yes."


def chat_ids(problem, system=""):
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": problem})
    return tiny.make_tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids


@pytest.fixture(scope="module")
def hinted(tmp_path_factory):
    rows = [{"prompt": text, "hint": f"secret {i}"} for i, text in enumerate(tiny.PROMPTS)]
    data = tiny.write_jsonl(tmp_path_factory.mktemp("hinted") / "data.jsonl", rows)
    return HINTED | {"data.source": str(data)}


def with_initial_adapters(config):
    """A peft model that starts where the run did."""
    settings = validation.resolve(config)
    mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
    ours = lora.start(tiny.load_decoder(config.student.model), settings.lora, mesh, settings.seed)
    described = peft.LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=list(config.lora.targets)
    )
    model = peft.get_peft_model(reference.load(config.student.model), described).double()
    for name, stacked in weights.by_name(lora.trainable(ours)).items():
        for part, values in zip(
            weights.hugging_face_names(name, ours.architecture), stacked, strict=True
        ):
            weight = model.get_parameter(f"base_model.model.{part}.default.weight")
            weight.data = torch.tensor(np.asarray(values), dtype=torch.float64)
    return model


def test_a_moving_average_with_a_hint_and_an_anchor_resumes_as_the_reference(
    pair, hinted, tmp_path
):
    changes = hinted | ANCHORED | {"teacher.weights": "ema", "teacher.ema_decay": 0.6}
    changes |= {"objective.name": "forward_kl", "train.updates_per_rollout": 2}
    opd_jax.train(pair.config(changes), tmp_path)
    config = pair.config(changes | {"steps": 3})
    result = opd_jax.train(config, tmp_path)

    replay = reference_methods.assert_replays(config, tmp_path, result)
    steps = [(row["objective/anchor_weight"], row["train/tokens"]) for row in result.metrics]
    assert sum(u * tokens for u, tokens in steps) == pytest.approx(sum(replay.anchor_weights), 1e-3)
    assert np.ptp(replay.anchor_weights) > 0.1
    asked = {
        tuple(chat_ids(text)): chat_ids(f"{text} Hint: secret {i}")
        for i, text in enumerate(tiny.PROMPTS)
    }
    for row in tiny.read_jsonl(tmp_path / "rollouts/3.jsonl"):
        assert asked[tuple(row["prompt_ids"])] == row["teacher_prompt_ids"]


def trainer_of(config):
    task = set_up(validation.resolve(config))
    return Trainer([task], None, {task.name: None}), task


def test_a_live_teacher_that_sees_no_more_gives_zero_loss_and_has_no_weights(pair, caplog):
    config = pair.config({"teacher.model": "", "teacher.weights": "live"})
    trainer, task = trainer_of(config)
    assert "nothing to learn" in caplog.text
    learner = trainer.learner(task)
    assert not learner.frozen and learner.teacher.model is trainer.state.student
    updates = trainer.step(1, task, 1).outputs.updates
    assert updates.tokens > 20 and updates.loss < 1e-6 and updates.grad_norm < 1e-5


def test_a_teacher_that_is_the_student_but_sees_a_draft_has_something_to_teach(pair):
    changes = {"teacher.model": "", "teacher.weights": "live", "responses.writer": "rewrite"}
    assert set_up(validation.resolve(pair.config(changes))).caveats() == []


@pytest.fixture(scope="module")
def obedient(tmp_path_factory):
    """A model that says "no no", or with the rule in its system prompt "yes yes"."""
    model, tokenizer = tiny.make_model("qwen2", initializer_range=0.05), tiny.make_tokenizer()
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(80):
        adam.zero_grad()
        for system, text in (("", "no no"), (RULE, "yes yes")):
            ids = [*tokenizer.encode(text), tiny.IM_END]
            logits = reference.logits(model, chat_ids(tiny.PROMPTS[step % 12], system), ids)
            torch.nn.functional.cross_entropy(
                logits, torch.tensor(ids), label_smoothing=0.02
            ).backward()
        adam.step()
    return tiny.save_model(tmp_path_factory.mktemp("obedient"), model.to(torch.bfloat16))


@pytest.fixture(scope="module")
def internalised(pair, obedient, tmp_path_factory):
    changes = {"student.model": str(obedient), "teacher.model": "", "teacher.weights": "initial"}
    changes |= {"teacher.system_prompt": RULE, "objective.name": "jsd", "steps": 60}
    changes |= {"lora.rank": 4, "lora.alpha": 8.0, "optimizer.learning_rate": 1e-2}
    config, workdir = pair.config(changes), tmp_path_factory.mktemp("internalised")
    return config, workdir, opd_jax.train(config, workdir)


def greedy(model, problem, system=""):
    prompt = torch.tensor([chat_ids(problem, system)])
    ids = model.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=tiny.IM_END)
    return tiny.make_tokenizer().decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)


def test_a_system_prompts_rule_is_learnt_and_shown_without_the_prompt(internalised, obedient):
    unseen, before = "is 50 + 7 odd?", reference.load(obedient)
    assert (greedy(before, unseen), greedy(before, unseen, RULE)) == ("no no", "yes yes")
    assert greedy(reference.load(internalised[2].export_path), unseen) == "yes yes"


def test_adapters_train_as_they_do_in_peft(internalised):
    student = with_initial_adapters(internalised[0])
    reference_methods.assert_replays(*internalised, steps=3, student=student)
    # The sampler has them merged, and the trainer apart.
    assert max(row["signal/sampler_logprob_gap"] for row in internalised[2].metrics) < 1e-4


def test_the_adapter_on_the_untouched_base_is_the_merged_export(internalised, obedient):
    _, workdir, result = internalised
    base, merged = reference.load(obedient), reference.load(result.export_path)
    for (name, before), after in zip(base.named_parameters(), merged.parameters(), strict=True):
        assert torch.equal(before, after) != name.endswith("_proj.weight")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        result.adapter_path, dtype=torch.float64
    )
    ids = torch.tensor([chat_ids(tiny.PROMPTS[3])])
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)

    written = (result.export_path / "model.safetensors").read_bytes()
    export_checkpoint(workdir)
    assert (result.export_path / "model.safetensors").read_bytes() == written
    names = (workdir / "checkpoints/60/default/_METADATA").read_text()
    assert "lora_A" in names and "embed_tokens" not in names and "base.weight" not in names


def test_with_adapters_the_base_is_held_once_and_never_changes(internalised):
    trainer, task = trainer_of(internalised[0])
    before = jax.device_get(jax.tree.map(np.array, lora.base(trainer.state.student)))
    for step in (1, 2):
        trainer.step(step, task, step)
    learner = trainer.learner(task)
    assert not learner.frozen
    for old, new in zip(*map(jax.tree.leaves, (before, learner.teacher.model)), strict=True):
        assert new.dtype == "bfloat16" and np.array_equal(old, new)


LORA = {"lora.rank": 4, "optimizer.learning_rate": 3e-3, "train.updates_per_rollout": 2}
MORE = {
    "live": {"teacher.weights": "live", "train.updates_per_rollout": 2},
    "initial with an anchor": ANCHORED | {"teacher.weights": "initial"},
    "an average of adapters": LORA
    | ANCHORED
    | {"teacher.weights": "ema", "teacher.ema_decay": 0.5},
    "live adapters": LORA | {"teacher.weights": "live", "lora.targets": ("q_proj", "down_proj")},
    "another teacher and an anchor": ANCHORED | {"objective.name": "reverse_kl"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MORE)
def test_other_teachers_resume_as_the_reference(pair, hinted, case, tmp_path):
    changes = hinted | MORE[case]
    if "teacher.weights" not in changes:
        changes["teacher.model"] = str(pair.teacher)
    changes |= {"eval.every": 2, "checkpoint.best": "eval/kl"}
    opd_jax.train(pair.config(changes), tmp_path)
    config = pair.config(changes | {"steps": 3})
    result = opd_jax.train(config, tmp_path)
    student = with_initial_adapters(config) if config.lora.rank else None
    reference_methods.assert_replays(config, tmp_path, result, student=student)
    assert (tmp_path / "export_best_adapter").exists() == bool(config.lora.rank)
