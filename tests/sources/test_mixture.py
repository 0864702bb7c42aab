"""Steps that hold rows of several tasks, each with its own teacher and objective."""

import types

import numpy as np
import pytest

import opd_jax
from opd_jax.config import methods, schema, validation
from opd_jax.data.game_set import GameSet
from opd_jax.diagnostics import alarms
from opd_jax.reporting import runs
from opd_jax.setup.task import set_up
from opd_jax.sources.mixture import Ingredient
from opd_jax.tracking import metrics
from tests import reference_methods, tiny
from tests.sources.test_agents import AGENT


@pytest.fixture(scope="module")
def two(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    model = tiny.make_model("qwen2", seed=5, hidden_size=16)
    model.generation_config.eos_token_id = tiny.STOP_IDS
    rows = [{"prompt": f"name {n} of the {'long ' * n}rivers"} for n in range(9)]
    return {
        "mix_tasks": True,
        "tasks.odd.weight": 2,
        "tasks.rivers.data.source": str(tiny.write_jsonl(folder / "rivers.jsonl", rows)),
        "tasks.rivers.teacher.model": str(tiny.save_model(folder / "teacher", model)),
        "tasks.rivers.objective.name": "forward_kl",
    }


class MixedReplay(reference_methods.Replay):
    """The loss is the mean of the tasks' own, by their weights."""

    def __init__(self, config):
        super().__init__(config)
        self.tasks, self.losses_by_task = {}, []
        for name, own in validation.by_task(validation.resolve(config)).items():
            self.tasks[name] = reference_methods.Replay(own, self.student)
        weights = {name: config.tasks[name].get("weight", 1) for name in self.tasks}
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def read_at_rollout(self, rows):
        for name, replay in self.tasks.items():
            replay.read_at_rollout([row for row in rows if row["task"] == name])

    def updates(self, rows):
        count = self.config.train.updates_per_rollout
        by_task = [[row for row in rows if row["task"] == name] for name in self.tasks]
        shares = (np.array_split(own, count) for own in by_task)
        return map(np.concatenate, zip(*shares, strict=True))

    def update_loss(self, rows):
        losses = {
            name: replay.update_loss([row for row in rows if row["task"] == name])
            for name, replay in self.tasks.items()
        }
        self.losses_by_task.append({name: loss.item() for name, loss in losses.items()})
        return sum(self.shares[name] * loss for name, loss in losses.items())


def test_a_mixed_run_equals_pytorch_and_samples_in_one_loop(pair, two, tmp_path):
    config = pair.config(two)
    result = opd_jax.train(config, tmp_path)
    replay = reference_methods.assert_replays(config, tmp_path, result, replay=MixedReplay(config))
    for step, (logged, losses) in enumerate(
        zip(result.metrics, replay.losses_by_task, strict=True)
    ):
        rows = tiny.read_jsonl(tmp_path / f"rollouts/{step + 1}.jsonl")
        assert [row["task"] for row in rows] == ["odd"] * 8 + ["rivers"] * 4
        assert all(row["task"] in row["prompt"] for row in rows)
        for name, loss in losses.items():
            assert logged[f"train/{name}/loss"] == pytest.approx(loss, rel=1e-3)
        assert logged["train/tokens"] == sum(sum(row["loss_mask"]) for row in rows)
        assert logged["perf/decode_steps"] <= 12


def prompts_of(workdir, task):
    steps = sorted(workdir.glob("rollouts/*.jsonl"), key=lambda path: int(path.stem))
    rows = [row for path in steps for row in tiny.read_jsonl(path)]
    return [row["prompt"] for row in rows if row["task"] == task][::4]


@pytest.mark.slow
def test_it_resumes_and_forks_with_the_prompts_that_turns_would_have(pair, two, tmp_path):
    changes = two | {"train.updates_per_rollout": 2, "tasks.rivers.rollout.max_new_tokens": 7}
    changes |= {"eval.every": 3, "checkpoint.every": 2, "checkpoint.keep": 3}
    opd_jax.train(pair.config(changes), tmp_path / "mixed")
    config = pair.config(changes | {"steps": 3})
    result = opd_jax.train(config, tmp_path / "mixed")
    replay = MixedReplay(config)
    reference_methods.assert_replays(config, tmp_path / "mixed", result, replay=replay)

    in_turn = changes | {"mix_tasks": False, "steps": 5}
    opd_jax.train(pair.config(in_turn), tmp_path / "turns")
    opd_jax.train(pair.config(in_turn | {"fork_from": f"{tmp_path}/mixed:2"}), tmp_path / "fork")
    for task, each in (("odd", 2), ("rivers", 1)):
        expected = prompts_of(tmp_path / "turns", task)
        assert prompts_of(tmp_path / "mixed", task) == expected[: 3 * each]
        assert prompts_of(tmp_path / "fork", task)[:2] == expected[2 * each :][:2]


@pytest.mark.slow
def test_an_environment_and_another_writer_share_a_step(pair, two, tmp_path):
    played = {f"tasks.game.{key}": AGENT[key] for key in AGENT if key.startswith(("env", "data"))}
    others = {"tasks.rivers.responses.writer": "teacher", "rollout.prompts": 4, "steps": 1}
    config = pair.config(two | played | others | {"tasks.game.environment.max_turns": 2})
    result = opd_jax.train(config, tmp_path)
    reference_methods.assert_replays(config, tmp_path, result, replay=MixedReplay(config))
    assert 0 < result.metrics[0]["perf/environment_wait"] < 1


@pytest.mark.slow
def test_tasks_in_turn_have_their_own_objectives(pair, two, tmp_path):
    config = pair.config(two | {"mix_tasks": False})
    result, replay = opd_jax.train(config, tmp_path), MixedReplay(config)
    replay.update_loss = lambda rows: replay.tasks[rows[0]["task"]].update_loss(rows)
    replay.updates = lambda rows: [rows]
    reference_methods.assert_replays(config, tmp_path, result, replay=replay)


def test_alarms_and_the_report_read_a_tasks_own_metrics(pair, two, tmp_path):
    def row(step):
        entropy = 2.0 if step < 20 else 0.001
        own = {"odd": {"rollout/entropy": entropy, "rollout/accuracy": 0.8}}
        own["rivers"] = {"rollout/entropy": 0.2}
        common = {"train/loss": 1.0, "signal/teacher_entropy": 1.0}
        by_task = {name: scalars | common for name, scalars in own.items()}
        return {"step": step} | metrics.of_tasks(by_task, [0.5, 0.5])

    history, settings = [*map(row, range(1, 41))], validation.resolve(pair.config(two))
    assert history[0]["rollout/entropy"] == pytest.approx(1.1)
    raised = [alarms.at_last_step(history, settings, task) for task in ("odd", "rivers")]
    assert [[alarm.kind for alarm in own] for own in raised] == [["entropy_collapse"], []]

    run = types.SimpleNamespace(rows={own["step"]: own for own in history})
    track = runs._track(0, run, "rivers", ["odd", "rivers"])
    assert "rollout/accuracy" not in track.metrics
    assert set(track.metrics["rollout/entropy"].values()) == {0.2}


def test_a_fork_can_begin_a_tasks_data_inside_a_draw(pair):
    task = set_up(validation.resolve(pair.config()))
    expected = task.data.for_step(1)[:2]
    task.data.offset = -2  # As for a task that is new after one step, of which it would have two.
    ingredient = Ingredient(task.method.sources[0], 2, 0.5, task.pair.tables)
    assert ingredient.drawn(task.data.at, 2) == expected


def test_a_stretch_of_games_runs_across_steps():
    description = types.SimpleNamespace(games=None)
    games = GameSet(description, "", 0, schema.Sampling(prompts=3, group_size=2), (9, 9))
    assert games.at(range(2, 4)) == games.for_step(1)[4:] + games.for_step(2)[:2]


@pytest.mark.parametrize(
    ("weights", "prompts", "expected"),
    [((1, 1, 1), 16, [5, 6, 5]), ((0.1, 0.3), 8, [2, 6]), ((1, 1), 3, [2, 1])],
)
def test_the_tasks_prompts_add_up_to_a_steps(pair, weights, prompts, expected):
    tasks = {f"tasks.t{n}.weight": weight for n, weight in enumerate(weights)}
    config = pair.config(tasks | {"mix_tasks": True, "rollout.prompts": prompts})
    settings = validation.resolve(config)
    assert [*methods.mixed_prompts(settings, validation.by_task(settings)).values()] == expected


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tasks.odd.weight": 100}, "rivers gets 0 of 3 prompts"),
        ({"tasks.odd.train.updates_per_rollout": 2}, "one train.updates_per_rollout"),
        ({"rollout.max_age": 1}, "rollout.max_age of the task odd"),
        ({"mesh.offload_teachers": True}, "needs all teachers"),
        ({"tasks.rivers": None}, "two or more tasks"),
    ],
)
def test_what_cannot_share_a_step_is_refused(pair, two, changes, said):
    with pytest.raises(opd_jax.UserError, match=said):
        validation.resolve(pair.config(two | changes))
