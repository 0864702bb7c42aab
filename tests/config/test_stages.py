import re

import pytest

import opd_jax
from opd_jax.config import stages, validation


def resolve(overrides=None, spec="configs/stages.py"):
    found = stages.resolve(validation.resolve(opd_jax.load_config(spec, overrides)))
    return {name: validation.resolve(s.values, needs_teacher=False) for name, s in found.items()}


@pytest.mark.parametrize("preset", ["", "cpu"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "stages",
            {
                "adapt": ("T", "", "D"),
                "write": ("S", "stage:adapt", "D"),
                "sft": ("S", "", "stage:write"),
                "distil": ("stage:sft", "stage:adapt", "D"),
            },
        ),
        (
            "cold_start",
            {
                "write": ("S", "T", "D"),
                "sft": ("S", "", "stage:write"),
                "distil": ("stage:sft", "T", "D"),
            },
        ),
        ("adapted_teacher", {"adapt": ("T", "", "D"), "distil": ("S", "stage:adapt", "D")}),
    ],
)
def test_a_users_models_and_data_reach_every_stage(name, preset, expected, caplog):
    own = {"student.model": "S", "teacher.model": "T", "data.source": "D"}
    found = resolve(own, f"configs/{name}.py:{preset}")
    assert [
        (key, (s.student.model, s.teacher.model, s.data.source)) for key, s in found.items()
    ] == list(expected.items())
    assert not caplog.text
    for stage in found.values():
        if stage.objective.name in ("sft", "grpo"):
            assert (stage.mask.strings, stage.mask.stop) == ((), "keep")


def test_overrides_change_move_and_remove_stages(caplog):
    found = resolve(
        {
            "stages.sft.steps": "3",
            "stages.sft.student.system_prompt": "007",
            "stages.distil": "None",
            "stages.more.order": "0.5",
            "steps": "7",
        }
    )
    assert [(name, s.steps) for name, s in found.items()] == [
        ("more", 7),
        ("adapt", 200),
        ("write", 7),
        ("sft", 3),
    ]
    assert found["sft"].student.system_prompt == "007"
    assert "adds the stage more" in caplog.text
    assert re.findall(r"steps does not reach the stage (\w+)", caplog.text) == ["adapt", "sft"]


def test_a_model_that_no_stage_descends_from_is_pointed_out(caplog):
    resolve({"stages.adapt.student.model": "other", "teacher.model": "T"})
    assert "teacher.model does not reach the stage distil" in caplog.text


def test_a_stage_does_not_inherit_what_belongs_to_something_that_it_replaces():
    found = resolve(
        {
            "objective.name": "jsd",
            "objective.options.beta": 0.1,
            "data.prompt_key": "task",
            "student.system_prompt": "small",
            "teacher.system_prompt": "large",
        }
    )
    assert (found["distil"].objective.options, found["sft"].objective.options) == (
        {"beta": 0.1},
        {},
    )
    assert (found["write"].data.prompt_key, found["sft"].data.prompt_key) == ("task", "")
    assert [found[name].student.system_prompt for name in ("adapt", "sft")] == ["large", "small"]


@pytest.mark.parametrize(
    "method",
    [
        {"objective.support": "student", "objective.add_sampled": True, "mask.top_entropy": 0.2},
        {"objective.name": "sampled", "objective.gamma": 1},
        {"objective.weight": 0.1, "objective.reward_weight": 1, "objective.anchor_share": 0.2},
        {"responses.writer": "rewrite", "responses.student_share": 0.5},
        {"teacher.template": "{problem} {privileged}", "data.privileged_key": "solution"},
    ],
)
def test_the_distillations_method_leaves_grpo_and_sft_as_they_are(method):
    usual, found = resolve(), resolve(method)
    assert found["adapt"] == usual["adapt"] and found["distil"] != usual["distil"]
    for section in ("objective", "mask", "responses"):
        assert getattr(found["sft"], section) == getattr(usual["sft"], section)


def test_a_task_takes_an_output_too():
    config = opd_jax.load_config(
        "configs/multitask.py:cpu",
        {
            "stages.a.order": 1,
            "stages.a.tasks.alfworld": "None",
            "stages.b.order": 2,
            "stages.b.tasks.math.teacher.model": "stage:a",
        },
    )
    a, b = stages.resolve(validation.resolve(config)).values()
    tasks = validation.by_task(validation.resolve(b.config(lambda name: f"/{name}/export")))
    assert list(a.values["tasks"]) == ["math"] and list(tasks) == ["alfworld", "math"]
    assert tasks["math"].teacher.model == "/a/export" != tasks["alfworld"].teacher.model


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("stages.sft.stpes", "3", "Did you mean stages.sft.steps?"),
        ("stages.sft.ordr", "3", "Did you mean stages.sft.order?"),
        ("stages.sft.steps", "ten", "In the stage sft: steps is 'ten'"),
        ("stages.sft.rollout.group_size", "2", "In the stage sft: With responses.writer=data"),
        ("stages.sft.command", "eval", "stages.sft.command is 'eval'"),
        ("stages.sft.order", "2", "both have the order 2"),
        ("stages.sft.order", "5", "stage:sft, which does not run before this one"),
        ("stages.stf.steps", "3", "Set stages.stf.order"),
        ("stages.stf", "None", "There is no stage stf to remove. Did you mean sft?"),
        ("stages.sft", "None", "In the stage distil: student.model is stage:sft, and there is no"),
        ("stages.sft", "3", "must be a dictionary"),
        ("stages.A/b.order", "9", "names a folder"),
        ("stages.distil.teacher.model", "stage:write", "which makes a data file"),
        ("stages.distil.data.source", "stage:sft", "which makes a model"),
        ("stages.distil.teacher.model", "shared:teacher", "Only a stage's student.model"),
        ("stages.write.teacher.model", "", "In the stage write: write needs one teacher.model"),
        ("teacher.model", "", "In the stage adapt: student.model is shared:teacher"),
    ],
)
def test_a_mistake_is_explained(key, value, message):
    with pytest.raises(opd_jax.UserError, match=re.escape(message)):
        resolve({key: value})
