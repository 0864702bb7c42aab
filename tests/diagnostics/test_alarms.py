"""Each rule on made-up histories, and each fix against the settings that it is for."""

import shlex

import pytest

import opd_jax
from opd_jax import main
from opd_jax.config import files, schema, validation
from opd_jax.config import stages as staging
from opd_jax.diagnostics import remedies
from opd_jax.objectives import recipe
from opd_jax.training.watch import Watch
from opd_jax.workdir import ledger
from tests import tiny
from tests.diagnostics.histories import (
    GRPO,
    HEALTHY,
    PRIVILEGED,
    SELF,
    STEADY,
    noisy,
    raised,
    settings,
)

LONG = {"rollout/length": 1000, "rollout/truncated": 0.9}
FAULTS = {
    "entropy_collapse": {"rollout/entropy": 0.1},
    "length_explosion": LONG | {"rollout/length": 1100},
    "loops": {"signal/repetition": 0.8},
    "mass_leaving_support": {"signal/student_mass_on_support": 0.4},
    "falling_overlap": {"signal/overlap": 0.45},
    "vanishing_hedging": {"signal/hedging": 1.0},
    "gradient_spikes": {"train/grad_norm": 15.0},
}
EVERYTHING = {name: value for fault in FAULTS.values() for name, value in fault.items()}


def history(later, throughout=None, steps=50):
    """It changes at step 21."""
    return [
        {"step": step} | STEADY | (throughout or {}) | (later if step > 20 else {})
        for step in range(1, steps + 1)
    ]


def kinds(rows, changes=None):
    return [alarm.kind for alarm in raised(rows, settings(changes))]


@pytest.mark.parametrize("kind", schema.ALARMS)
def test_each_fault_raises_its_own_alarm_once(kind):
    (alarm,) = raised(history(FAULTS[kind]), settings(PRIVILEGED))
    assert (alarm.kind, alarm.step) == (kind, 23 if kind == "gradient_spikes" else 28)
    assert "nan" not in alarm.message
    for off in ({"alarms.ignore": kind}, {"alarms.enabled": False}):
        assert not kinds(history(FAULTS[kind]), PRIVILEGED | off)
    rows = history(FAULTS[kind], steps=22) + history({})[22:]
    assert not kinds(rows, PRIVILEGED)  # Two odd batches.


@pytest.mark.parametrize(
    ("later", "changes", "expected"),
    [
        ({"rollout/entropy": 0.1, "signal/teacher_entropy": 0.15}, {}, []),
        ({"rollout/entropy": 0.01, "signal/teacher_entropy": None}, {}, []),
        ({"rollout/entropy": 0.01, "signal/teacher_entropy": 0.01}, SELF, []),
        (
            {"rollout/entropy": 0.01, "signal/teacher_entropy": 0.01},
            SELF | {"teacher.weights": "live"},
            ["entropy_collapse"],
        ),
        ({"rollout/entropy": 0.01}, GRPO, ["entropy_collapse"]),
        ({"rollout/entropy": 0.01, "rollout/accuracy": 0.95}, GRPO, []),
        (LONG | {"rollout/length": 9000, "signal/log_ratio": 0.1}, {}, []),
        ({"rollout/length": 9000}, {}, []),
        (FAULTS["length_explosion"], GRPO, ["length_explosion"]),
        (FAULTS["length_explosion"] | {"rollout/accuracy": 0.7}, GRPO, []),
        ({"rollout/length": 9000, "signal/repetition": 0.72}, {}, []),
        (
            FAULTS["length_explosion"] | {"signal/log_ratio": 0.01, "signal/repetition": 0.9},
            {},
            ["length_explosion", "loops"],
        ),
        ({"signal/student_mass_on_support": 0.4, "signal/teacher_mass_on_support": 0.45}, {}, []),
        (FAULTS["falling_overlap"], SELF | {"objective.reward_weight": 1.0}, []),
        (FAULTS["vanishing_hedging"], {}, []),
        (FAULTS["vanishing_hedging"], PRIVILEGED | {"teacher.system_prompt": "Be brief."}, []),
        (FAULTS["vanishing_hedging"] | {"rollout/accuracy": 0.2}, {}, ["vanishing_hedging"]),
        (FAULTS["vanishing_hedging"] | {"rollout/length": 4}, PRIVILEGED, []),
        ({"train/grad_norm": None}, {}, ["gradient_spikes"]),
        ({"train/grad_norm": None, "train/tokens": 0}, {}, []),
        (dict.fromkeys(STEADY), {}, []),
    ],
)
def test_what_tells_a_fault_from_what_a_run_is_meant_to_do(later, changes, expected):
    assert kinds(history(later), changes) == expected


def test_a_level_that_was_always_so_is_no_fall():
    poor = {"signal/student_mass_on_support": 0.3, "signal/overlap": 0.1, "rollout/entropy": 0.1}
    assert not kinds(history({}, poor | {"signal/repetition": 0.8} | LONG))
    assert kinds(history({}, {"signal/repetition": 0.95})) == ["loops"]


def test_steps_with_tied_rewards_are_not_the_usual_gradient():
    rows = history({}, {"train/grad_norm": 1e-3, "rollout/tied_groups": 1.0}, steps=90)
    for row in rows[3::3]:
        row |= {"train/grad_norm": 1.0, "rollout/tied_groups": 0.5}
    assert not kinds(rows, GRPO)


def test_only_the_students_own_responses_count():
    rows, teacher = history(EVERYTHING), PRIVILEGED | {"responses.writer": "teacher"}
    assert set(kinds(rows, teacher)) == {
        "mass_leaving_support",
        "falling_overlap",
        "gradient_spikes",
    }
    mixed = teacher | {"responses.student_share": 0.5}
    for by_student, expected in ((0.0, set()), (1.0, set(schema.ALARMS))):
        rows = history(EVERYTHING | {"rollout/by_student": by_student}, {"rollout/by_student": 1.0})
        assert set(kinds(rows, mixed)) == expected


def test_tasks_are_watched_apart_and_get_keys_of_their_own():
    run = settings({"tasks.a.rollout.top_p": 1.0, "tasks.b.weight": 1.0})
    rows = history({}, steps=70)
    for row in rows:
        task = "ab"[row["step"] % 2]
        row |= FAULTS["loops"] if task == "a" and row["step"] > 30 else {}
        row |= {name.replace("/", f"/{task}/", 1): value for name, value in row.items()}
    (alarm,) = raised(rows, run, "a")
    assert (alarm.step, alarm.task, alarm.fix) == (46, "a", {"tasks.a.rollout.top_p": 0.9})
    assert not raised(rows, run, "b")


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_noisy_healthy_run_raises_none(kind):
    assert not raised(*noisy(kind, seed=0, steps=150))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        GRPO,
        PRIVILEGED | {"teacher.weights": "ema", "objective.name": "jsd"},
        PRIVILEGED | {"objective.anchor_share": 0.2, "rollout.temperature": 0.0},
        PRIVILEGED | {"objective.name": "sampled", "objective.gamma": 0.5, "rollout.top_p": 1.0},
        {"objective.name": "sampled", "objective.options.clip": 0.1, "optimizer.clip_norm": 0.0},
        {"objective.name": "topk", "objective.support": "student", "mask.stop": "mask"}
        | {"objective.add_sampled": True},
        {"objective.name": "topk_raw", "environment.name": "alfworld"},
        {"objective.name": "topk_tail_sampled", "objective.reward_weight": 1.0},
        {"objective.name": "sampled", "objective.clip_advantage": 2.0},
        {"objective.name": "sampled", "objective.importance": "clip"},
        {"responses.hook": lambda group: None},
        {"mix_tasks": True, "tasks.a.weight": 1.0, "tasks.b.weight": 1.0},
        {"rollout.max_age": 2},
    ],
)
def test_every_fix_is_a_valid_change(changes):
    run = settings(changes)
    before = dict(files.dotted_items(run.as_plain_data()))
    for kind in schema.ALARMS:
        for _, fix in getattr(remedies, kind)(run):
            assert fix and all(before.get(key) != value for key, value in fix.items())
            recipe.from_settings(settings(changes | fix).objective)
    settings(changes | remedies.prefix_damage(run).fix)


def test_a_resumed_watch_says_what_an_unbroken_one_does(tmp_path, caplog):
    run = settings(PRIVILEGED | {"objective.name": "sampled", "objective.options.clip": 0.1})
    rows = history(EVERYTHING)
    for folder, starts in (("whole", [(0, 50)]), ("broken", [(0, 30), (25, 40), (28, 50)])):
        (tmp_path / folder).mkdir()
        caplog.clear()
        for done, last in starts:
            watch = Watch(tmp_path / folder, run, done)
            for step in range(done + 1, last + 1):
                watch.look(rows[:step], "")
    saved = tiny.read_jsonl(tmp_path / "broken/alarms.jsonl")
    assert saved == tiny.read_jsonl(tmp_path / "whole/alarms.jsonl")
    assert sorted(row["kind"] for row in saved) == sorted(schema.ALARMS)

    # The printed flags can be pasted.
    flags = caplog.messages[0].partition("Fix: ")[2].partition(" (a changed")[0]
    overrides, others = main._split_overrides(shlex.split(flags))
    fixed = settings(PRIVILEGED | {"objective.options.clip": 0.1} | overrides).objective
    assert (fixed.name, fixed.options, others) == ("reverse_kl", {}, [])


def test_a_stages_fix_reaches_that_stage_alone(tmp_path):
    changes = {"student.model": "student", "teacher.model": "teacher", "stages.b.order": 2}
    changes |= {"stages.a.order": 1, "stages.a.optimizer.learning_rate": 1e-3}
    changes |= {"stages.b.student.model": "stage:a"}

    def stages_with(fix):
        return staging.resolve(validation.resolve(opd_jax.load_config(overrides=changes | fix)))

    ledger.Ledger(tmp_path, begun=stages_with({})).write()
    (folder := tmp_path / "stages/a").mkdir(parents=True)
    watch = Watch(folder, settings({"optimizer.learning_rate": 1e-3}), 0)
    watch.look(history(FAULTS["gradient_spikes"], steps=23), "")
    (alarm,) = tiny.read_jsonl(folder / "alarms.jsonl")
    rates = [s.values["optimizer"]["learning_rate"] for s in stages_with(alarm["fix"]).values()]
    assert rates == [2.5e-4, opd_jax.load_config().optimizer.learning_rate]


def test_an_unknown_kind_is_refused():
    with pytest.raises(opd_jax.UserError, match=r"alarms\.ignore is \('loop',\).*loops"):
        validation.resolve(opd_jax.load_config(overrides={"alarms.ignore": "loop"}))
