import dataclasses
import re

import pytest

import opd_jax
from opd_jax.config import schema, validation


def resolve(spec="configs/demo.py", **overrides):
    return validation.resolve(opd_jax.load_config(spec, overrides))


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.learning_rate", "1e-5", 1e-5),
        ("rollout.temperature", "0", 0.0),
        ("train.remat", "true", True),
        ("student.system_prompt", "007", "007"),
        ("mask.strings", "('<a>', 'b,c')", ("<a>", "b,c")),
        ("mask.strings", '["<a>"]', ("<a>",)),
        ("mask.strings", "<a>, </a>", ("<a>", "</a>")),
        ("mask.strings", "None", ()),
        ("mask.strings", "", ()),
        ("mask.tokens", "17", (17,)),
        ("teacher.template_kwargs", '{"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_text_is_read_by_the_type_of_its_key(key, text, expected):
    section, name = key.split(".")
    assert getattr(getattr(resolve(**{key: text}), section), name) == expected


def test_one_template_argument_can_be_set():
    settings = resolve(**{"student.template_kwargs.enable_thinking": "False"})
    assert settings.student.template_kwargs == {"enable_thinking": False}
    assert settings.teacher.template_kwargs == {}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rollout.topp", "1", "Did you mean rollout.top_p?"),
        ("rollout", "1", "group of settings"),
        ("steps.many", "1", "not a setting"),
        ("steps", "ten", "steps is 'ten', but it must be a whole number"),
        ("steps", "2.5", "whole number"),
        ("steps", "True", "whole number"),
        ("steps", "0", "at least 1"),
        ("rollout.top_p", "1.5", "at most 1"),
        ("optimizer.learning_rate", "NaN", "finite"),
        ("objective.k", "1", "at least 2"),
        ("objective.reduction", "mean", "one of: token, sequence"),
        ("mask.strings", "('a'", "list of non-empty strings"),
        ("mask.strings", "('',)", "list of non-empty strings"),
        ("mask.strings", "x" * 300, "limit is 256"),
        ("student.template_kwargs", "3", "dictionary"),
        ("student.template_kwargs", '{"a.b": 1}', "Rename that key"),
        ("student.model", "", "student.model is empty"),
        ("data.template", "Solve it.", "Add {problem}"),
        ("train.updates_per_rollout", "3", "divisor of 8"),
    ],
)
def test_a_wrong_setting_is_explained(key, value, message):
    with pytest.raises(opd_jax.UserError, match=re.escape(message)):
        resolve(**{key: value})


def test_a_typo_made_in_python_is_caught_too():
    config = opd_jax.load_config()
    config.optimizer.learning_rat = 1.0
    with pytest.raises(opd_jax.UserError, match=r"Did you mean optimizer\.learning_rate"):
        validation.resolve(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "defines no get_config"),
        ("def get_config(): return 3", "Return a ConfigDict"),
        ("def get_config():\n    return missing", "line 2: NameError"),
        ("def get_config(:", "SyntaxError"),
    ],
)
def test_a_broken_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(opd_jax.UserError, match=message):
        opd_jax.load_config(tmp_path / "mine.py")


def test_bundled_configs_load_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paper = resolve("configs/math.py")
    assert paper.rollout == schema.Sampling(16, 8, 16384, temperature=1.0, top_p=0.9)
    assert (paper.objective.k, paper.train.updates_per_rollout, paper.steps) == (32, 2, 400)
    assert paper.optimizer == schema.Optimizer("adamw", 2e-6, 0, "constant", 0.01, 1.0, 0.9, 0.999)
    assert "SmolLM2" in resolve("configs/math.py:cpu").student.model


@pytest.mark.parametrize(
    ("preset", "objective", "top_p", "masked"),
    [
        ("sampled", {"name": "sampled"}, 1.0, False),
        ("sampled_mask", {"name": "sampled"}, 1.0, True),
        ("sampled_top_p", {"name": "sampled"}, 0.9, False),
        ("topk", {}, 0.9, False),
        ("topk_mask", {}, 0.9, True),
        ("topk_no_top_p", {}, 1.0, False),
        ("topk_raw", {"name": "topk_raw"}, 0.9, False),
        ("variant2", {"support": "student", "add_sampled": True}, 0.9, False),
        ("variant3", {"add_sampled": True}, 0.9, False),
        ("variant4", {"name": "topk_tail_sampled", "support": "student"}, 0.9, False),
        ("variant5", {"name": "topk_tail_sampled"}, 0.9, False),
    ],
)
def test_each_row_of_the_papers_ablations_has_a_preset(preset, objective, top_p, masked):
    authors = schema.Mask(tokens=("<", "think"), stop="mask", first_only=True)
    for size in ("", "cpu"):
        base = resolve(f"configs/math.py:{size}")
        actual = resolve(f"configs/math.py:{size},{preset}".replace(":,", ":"))
        assert actual == dataclasses.replace(
            base,
            origin=actual.origin,
            objective=schema.Objective(**{"name": "topk"} | objective),
            rollout=dataclasses.replace(base.rollout, top_p=top_p),
            mask=authors if masked else schema.Mask(stop="keep"),
        )


def test_the_recommended_preset_is_the_papers_run_with_the_default_objective():
    paper, ours = resolve("configs/math.py"), resolve("configs/math.py:recommended")
    assert (paper.objective.name, paper.mask.stop) == ("topk", "mask")
    mask = dataclasses.replace(paper.mask, stop=schema.Mask().stop)
    changes = {"origin": ours.origin, "objective": schema.Objective(), "mask": mask}
    assert ours == dataclasses.replace(paper, **changes)
    for name in ("alfworld", "webshop", "multitask"):
        assert opd_jax.load_config(f"configs/{name}.py").objective.name == "topk"


@pytest.mark.parametrize("preset", ["", "cpu"])
def test_the_two_task_config_is_made_of_the_other_two(preset):
    tasks = validation.by_task(
        validation.resolve(opd_jax.load_config(f"configs/multitask.py:{preset}"))
    )
    assert list(tasks) == ["alfworld", "math"]
    for name, task in tasks.items():
        alone = validation.resolve(opd_jax.load_config(f"configs/{name}.py:{preset}"))
        for section in ("student", "teacher", "rollout", "mask", "train", "environment"):
            assert getattr(task, section) == getattr(alone, section)
        assert (task.eval.sources, task.data.source) == (alone.eval.sources, alone.data.source)


def test_an_override_that_a_task_shadows_is_pointed_out(caplog):
    opd_jax.load_config("configs/multitask.py", {"teacher.model": "m", "rollout.top_p": 0.5})
    assert "tasks.math.teacher.model" in caplog.text and "top_p" not in caplog.text


def test_webshop_asks_for_its_teacher():
    with pytest.raises(opd_jax.UserError, match=r"teacher\.model is empty"):
        validation.resolve(opd_jax.load_config("configs/webshop.py"))


def test_a_task_does_not_inherit_what_belongs_to_something_that_it_replaces():
    overrides = {"eval.sources": "test.jsonl", "tasks.sums.data.source": "builtin:sums"}
    overrides |= {
        "tasks.shop.environment.name": "webshop",
        "tasks.more.environment.options.objects": 5,
    }
    config = opd_jax.load_config("configs/alfworld.py:cpu", overrides)
    more, shop, sums = validation.by_task(validation.resolve(config)).values()
    assert more.environment.options == {"data": "generated", "receptacles": 3, "objects": 5}
    assert (shop.environment.options, sums.environment.name) == ({}, "")
    assert [task.eval.sources for task in (more, shop, sums)] == ["", "", "test.jsonl"]


def test_a_slip_in_a_tasks_name_is_noticed(caplog):
    with pytest.raises(opd_jax.UserError, match="Did you mean alfworld"):
        opd_jax.load_config("configs/multitask.py", {"tasks.alfword": "None"})
    opd_jax.load_config("configs/multitask.py", {"tasks.maths.rollout.top_p": 0.5})
    assert "adds the task maths" in caplog.text


def test_an_ablation_reaches_both_tasks():
    config = opd_jax.load_config("configs/multitask.py:cpu,sampled")
    for task in validation.by_task(validation.resolve(config)).values():
        assert (task.objective.name, task.rollout.top_p) == ("sampled", 1)
        assert task.mask == schema.Mask(stop="keep")


def test_a_callable_dataclass_is_stored_by_name_and_reads_back():
    @dataclasses.dataclass
    class Longer:
        least: int

        def __call__(self, attempt):
            return len(attempt.response) > self.least

    stored = resolve(**{"eval.grader": Longer(3)}).as_plain_data()
    assert validation.resolve(stored).eval.grader == "custom:function"
