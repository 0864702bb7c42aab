"""The checks that need no weights, on folders that have none."""

import shutil

import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.models import source
from opd_jax.workdir import record
from tests import tiny
from tests.doctoring.patients import faults, notes

STATIC = {"doctor.static_only": True}
OPENS_THINK = tiny.CHATML + "<think>\n"
SELF = {"teacher.model": "", "teacher.weights": "initial"}
HINTED = SELF | {"teacher.template": "{problem} Hint: {privileged}"}


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(_):
        raise opd_jax.UserError("The weights were asked for.")

    monkeypatch.setattr(source.ModelSource, "weight_files", refuse)


pytestmark = pytest.mark.usefixtures("no_weights")


@pytest.mark.parametrize(
    ("tokenizer", "changes", "kind", "fix"),
    [
        ({"template": OPENS_THINK}, {}, "thinking_template", {"teacher.strip_think": True}),
        (
            {},
            {"student.template_kwargs.enable_thinking": False},
            "thinking_template",
            {"teacher.template_kwargs.enable_thinking": False},
        ),
        (
            {"specials": [*tiny.SPECIALS, "<think>", "</think>", "<tool>", "<unused>"]},
            {"mask.strings": ("</think>",), "data.template": "{problem} Use <tool>."},
            "split_marker",
            {"mask.strings": ["</think>", "<think>", "<tool>"]},
        ),
        ({}, {"rollout.max_new_tokens": 600}, "context", {"rollout.max_new_tokens": 512 - 21}),
    ],
)
def test_a_fault_and_its_fix(ward, tokenizer, changes, kind, fix):
    changes = (
        STATIC | changes | {"teacher.model": ward.with_tokenizer("teacher", kind, **tokenizer)}
    )
    result = ward.examine(changes=changes)
    assert set(faults(result)) == {kind} and result.fix == fix and not result.measurements
    assert faults(ward.examine(changes=changes | fix)) == {}


def test_another_template_is_shown_and_is_no_fault(ward):
    teacher = ward.with_tokenizer("teacher", "brackets", template=tiny.BRACKETS)
    result = ward.examine(changes=STATIC | {"teacher.model": teacher})
    assert faults(result) == {}
    assert notes(result)["template"].evidence["teacher"].endswith("[user] QUESTION [you]")


def test_prompts_that_training_would_skip(ward):
    rows = [{"prompt": "a" * length} for length in (1, 2, 3, 30)]
    changes = {"data.source": str(tiny.write_jsonl(ward.folder / "long.jsonl", rows))}
    changes |= STATIC | {"data.max_prompt_tokens": 32}
    found = faults(ward.examine(changes=changes))["skipped_prompts"]
    assert found.evidence == {"skipped": 1, "prompts": 4}
    assert faults(ward.examine(changes=changes | found.fix)) == {}


def test_static_findings_come_before_the_weights(ward, capsys):
    with pytest.raises(opd_jax.UserError, match="weights were asked for"):
        ward.examine("other_stop")
    assert "Fix: --config.mask.stop=merge" in capsys.readouterr().err


def test_privileged_text_per_problem_shared_or_absent(ward):
    own = STATIC | HINTED | {"data.privileged_key": "hint"}
    found = faults(ward.examine(changes=own))["privileged_text"]
    assert found.evidence["distinct"] == 24
    for healthy in (own | found.fix, own | {"data.privileged_key": "rule"}):
        result = ward.examine(changes=healthy)
        assert faults(result) == {} and "privileged_text" in notes(result)
    assert set(faults(ward.examine(changes=STATIC | SELF))) == {"nothing_to_teach"}
    assert (
        faults(ward.examine(changes=STATIC | SELF | {"teacher.system_prompt": "Be brief."})) == {}
    )


def test_fixes_reach_their_task_and_stage_and_later_stages_are_left(ward):
    changes = STATIC | {
        "stages.first.order": 1,
        "stages.first.tasks.sums.mask.stop": "keep",
        "stages.first.tasks.own.teacher.model": ward.model("other_stop"),
        "stages.first.tasks.own.teacher.system_prompt": "Be brief.",
        "stages.second.order": 2,
        "stages.second.student.model": "stage:first",
    }
    result = ward.examine("other_stop", changes=changes)
    assert result.fix == {"stages.first.tasks.sums.mask.stop": "merge"}
    assert faults(result)["stop_tokens"].as_plain_data()["task"] == "sums"
    assert notes(result)["stage_left"].stage == "second"
    assert faults(ward.examine("other_stop", changes=changes | result.fix)) == {}


def test_a_run_resumes_with_other_doctor_settings_and_a_file_is_no_workdir(ward, tmp_path):
    configs = [opd_jax.load_config(overrides=ward.overrides(changes=c)) for c in ({}, STATIC)]
    record.require_same_settings(tmp_path, *map(validation.resolve, configs))
    with pytest.raises(opd_jax.UserError, match="as a workdir"):
        opd_jax.doctor(configs[1], shutil.copy(ward.data, tmp_path / "file") / "below")
