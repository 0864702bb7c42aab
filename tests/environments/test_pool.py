import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from opd_jax.environments import EnvironmentPool
from opd_jax.errors import UserError
from tests.environments import games
from tests.environments.games import Counter, say

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pool():
    with EnvironmentPool(Counter, workers=1) as pool:
        yield pool


def report(pool, action):
    pool.reset({0: 0})
    return pool.step({0: say(action)})[0].observation


def ends(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_episodes_advance_apart_and_finished_ones_drop_out(pool):
    assert [turn.kind for turn in pool.reset({7: 99, 3: 10}).values()] == ["odd", "even"]
    turns = pool.step({7: say(1), 3: say(1)})
    assert (turns[7].done, turns[7].success, turns[7].score) == (True, True, 1.0)
    assert (turns[7].prompts, turns[7].kind) == ((), "odd")
    assert (turns[3].done, turns[3].observation, turns[3].action) == (False, "total 11", "1")
    with pytest.raises(ValueError, match="Episode 7 is not running"):
        pool.step({7: say(1)})
    pool.reset({7: 0})
    with pytest.raises(ValueError, match="Episode 3 is not running"):
        pool.step({3: say(1)})


def test_prompts_drop_the_oldest_history_first(pool):
    assert len(pool.reset({0: 10})[0].prompts) == 1
    for number in (1, 2, 3):
        prompts = pool.step({0: say(number)})[0].prompts
    assert [re.findall(r"total (\d+)", prompt) for prompt in prompts] == [
        ["11", "13", "16"],
        ["13", "16"],
        ["16"],
    ]
    assert "Observation 2: total 11\nAction 2: 2\n" in prompts[0]
    assert all("reach 100" in prompt and "<action>" in prompt for prompt in prompts)


def test_malformed_and_refused_actions_get_the_environments_answer(pool):
    pool.reset(dict.fromkeys(range(4), 0))
    turns = pool.step({0: "5", 1: say("{x.y} \ud800"), 2: "", 3: say(5)})
    assert [(turn.observation, turn.valid) for turn in turns.values()] == [
        ("total 5", False),
        ("what is {x.y} \ud800?", False),
        ("what is ?", False),
        ("total 5", True),
    ]
    assert not any(turn.done for turn in turns.values())


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("raise", r"ZeroDivisionError: division by zero \(games.py, line \d+\)"),
        ("exit", "SystemExit"),
        ("crash", "died in step: Killed"),
        ("fork", "died in step: exit code 3"),
        ("hang", "took over 1.5 s"),
    ],
)
def test_a_failure_loses_only_its_own_episode(action, cause):
    with EnvironmentPool(Counter, workers=1, timeout_seconds=1.5) as pool:

        def play(second):
            pool.reset({0: 10, 1: 21, 2: 30})
            pool.step({0: say(1), 1: say(1), 2: say("roll")})
            turns = pool.step({0: say(2), 1: say(second), 2: say(2)})
            return turns.pop(1), turns, pool.step({0: say(3), 2: say("roll")})

        lost, *others = play(action)
        assert (lost.done, lost.success, lost.kind) == (True, False, "odd")
        assert re.search(cause, lost.failure)
        assert others == list(play(1)[1:])
        assert others[1][0].observation == "total 16"


def test_a_crash_in_reset_loses_only_its_own_episode():
    with EnvironmentPool(Counter, {"unlucky": 2}, workers=1) as pool:
        turns = pool.reset({0: 1, 1: 2, 2: 3})
        assert [turn.failure is None for turn in turns.values()] == [True, False, True]
        assert pool.step({0: say(1)})[0].observation == "total 2"


def test_a_worker_killed_between_steps_costs_only_what_cannot_be_replayed(pool):
    pool.reset({0: 0, 1: 0})
    pid = int(pool.step({0: say(4), 1: say("pid")})[1].observation)
    os.kill(pid, signal.SIGKILL)
    assert ends(pid)
    turns = pool.step({0: say(1), 1: say(1)})
    assert turns[0].observation == "total 5"
    assert "went differently" in turns[1].failure


def test_results_do_not_depend_on_the_number_of_workers(pool):
    def play(pool):
        turns = [pool.reset({number: 2**31 - number // 8 for number in range(128)})]
        for action in ("roll", "set", "roll"):
            turns.append(pool.step(dict.fromkeys(range(128), say(action))))
        return turns

    with EnvironmentPool(Counter, workers=3) as three:
        turns = play(three)
    assert turns == play(pool)
    assert len({turn.observation for step in turns[1::2] for turn in step.values()}) == 2 * 16


def test_numpys_global_generator_is_each_episodes_own():
    import numpy as np

    class Dice(Counter):
        def step(self, action):
            return games.Observation(str(np.random.randint(10**9)))

    with EnvironmentPool(Dice, workers=1) as pool:
        pool.reset({0: 5, 1: 6, 2: 5})
        rolls = [pool.step(dict.fromkeys(range(3), "")) for _ in range(2)]
    for number, seed in enumerate((5, 6, 5)):
        expected = np.random.RandomState(seed).randint(10**9, size=2)
        assert [int(roll[number].observation) for roll in rolls] == list(expected)


def test_workers_step_in_parallel():
    with EnvironmentPool(Counter, workers=4) as pool:
        pool.reset(dict.fromkeys(range(4), 0))
        start = time.monotonic()
        pool.step(dict.fromkeys(range(4), say("nap")))
        assert time.monotonic() - start < 3 * 0.3


def test_workers_are_light_silent_and_off_the_accelerator(capfd, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with EnvironmentPool("tests.environments.games:Counter") as pool:
        assert report(pool, "heavy") == "[]"
        assert report(pool, "devices") == "('cpu', '')"
        assert report(pool, "shout") == "None"
    assert capfd.readouterr() == ("", "")


def test_workers_outlive_the_calling_thread_and_close_their_environments(tmp_path):
    with EnvironmentPool(Counter, {"closed": tmp_path / "closed"}, workers=1) as pool:
        with ThreadPoolExecutor(1) as thread:
            pid = thread.submit(report, pool, "pid").result()
        for _ in range(2):
            pool.reset({0: 0, 1: 1, 2: 2})
        assert report(pool, "pid") == pid
    assert (tmp_path / "closed").read_text() == "xxx"  # Three instances served all episodes.
    assert ends(int(pid))
    with pytest.raises(RuntimeError, match="closed"):
        pool.reset({0: 0})


def test_close_interrupts_a_hang():
    pool = EnvironmentPool(Counter, workers=1)
    pid = int(report(pool, "pid"))
    threading.Timer(0.2, pool.close).start()
    with pytest.raises(CancelledError):
        pool.step({0: say("hang")})
    assert ends(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="Needs Linux's parent-death signal.")
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_hanging_worker_dies_with_its_parent(sent):
    script = """
import signal
from opd_jax.environments import EnvironmentPool
from tests.environments.games import Counter, say
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = EnvironmentPool(Counter)
pool.reset({0: 0})
print(pool.step({0: say("pid")})[0].observation, flush=True)
pool.step({0: say("hang")})
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as run:
        worker = int(run.stdout.readline())
        time.sleep(0.3)
        run.send_signal(sent)
        run.wait(10)
    assert ends(worker)


def test_describe_reports_a_broken_constructor():
    class Broken(Counter):
        def __init__(self):
            raise OSError("no licence")

    with (
        EnvironmentPool(Broken) as pool,
        pytest.raises(UserError, match=r"OSError: no licence"),
    ):
        pool.reset({0: 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": -1}, "environment.history"),
        ({"workers": -1}, "environment.workers"),
        ({"timeout_seconds": 0}, "environment.timeout_seconds"),
        ({"options": {"closed": threading.Lock()}}, "cannot be sent"),
    ],
)
def test_wrong_settings(arguments, message):
    with pytest.raises(UserError, match=message):
        EnvironmentPool(Counter, **arguments)


def test_the_digest_follows_the_code_but_not_the_folder(tmp_path):
    source = Path(games.__file__).read_text()

    def digest(folder, text, by_name=True):
        (path := tmp_path / folder / "mine.py").parent.mkdir()
        path.write_text(text)
        named = f"{path}:Counter" if by_name else runpy.run_path(str(path))["Counter"]
        with EnvironmentPool(named) as pool:
            return pool.describe().digest

    first = digest("a", source)
    assert digest("b", "# Moved.\n" + source) == first
    assert digest("c", source.replace("+= int", "-= int")) != first
    # As in a config file, whose other lines may change between a run and its resumption.
    assert digest("d", source + "STEPS = 1", False) == digest("e", source + "STEPS = 2", False)
