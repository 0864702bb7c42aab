"""The command line under SIGKILL and SIGTERM. `make test-kills` runs these."""

import functools
import itertools
import os
import random
import signal
import time

import pytest

from opd_jax import storage
from tests import tiny
from tests.commands.test_evaluate import without_passes
from tests.hosts import clusters
from tests.hosts.test_hosts import without_timings
from tests.training.test_resume import contents

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def start(pair, tmp_path_factory):
    """A run with everything that keeps state: lazy data, evaluations and a best checkpoint."""
    folder = tmp_path_factory.mktemp("data")
    rows = [
        {"prompt": f"{'so ' * 60 * (i % 3 == 0)}is {i} odd?", "answer": i} for i in range(20002)
    ]
    run = {
        "steps": 12,
        "data.source": tiny.write_jsonl(folder / "large.jsonl", rows),
        "data.max_prompt_tokens": 80,
        "eval.sources": tiny.write_jsonl(folder / "small.jsonl", rows[1:3] + rows[4:6]),
        "eval.batch_size": 2,
        "eval.every": 5,
        "checkpoint.every": 2,
        "checkpoint.best": "eval/kl",
    }

    def start(workdir, hosts, changes=None):
        arguments = [
            "-c",
            clusters.MAIN,
            *pair.flags(run | (changes or {})),
            f"--workdir={workdir}",
        ]
        return clusters.started(arguments, hosts, devices=1)

    return start


def wait_until(host, condition):
    deadline = time.monotonic() + clusters.PATIENCE
    while host.poll() is None and not condition(host.said):
        assert time.monotonic() < deadline, host.said
        time.sleep(0.01)


def finish(start, workdir, hosts):
    with start(workdir, hosts) as group:
        for host in group:
            host.ends_with(0)


def being_evaluated(workdir):
    """The steps whose evaluation has begun and has not been logged."""
    rows = storage.read_json_lines(workdir / "metrics.jsonl")
    logged = {row["step"] for row in rows if "eval/kl" in row}
    return {int(path.parent.name) for path in workdir.glob("eval/*/evaluation.json")} - logged


def results(workdir, interrupted):
    """An evaluation at one of the `interrupted` steps may have taken more passes."""
    files = [contents(workdir, pattern) for pattern in ("export*/*", "rollouts/*", "eval/*/*")]
    assert all(files)
    for step in interrupted:
        files[-1] |= without_passes(contents(workdir, f"eval/{step}/evaluation.json"))
    rows = without_timings(tiny.read_jsonl(workdir / "metrics.jsonl"))
    for row in rows:
        if row["step"] in interrupted:
            del row["eval/decode_steps"]
    return rows, files


@pytest.mark.parametrize(("hosts", "kills", "age"), [(1, 10, 0), (1, 6, 3), (2, 2, 0), (2, 2, 3)])
def test_kills_at_random_moments_all_resume_exactly(start, tmp_path, hosts, kills, age):
    start = functools.partial(start, changes={"rollout.max_age": age})
    seed = int(os.environ.get("KILL_SEED", random.randrange(10**6)))
    print(f"KILL_SEED={seed}")
    chance, unbroken, interrupted = random.Random(seed), tmp_path / "unbroken", set()
    finish(start, unbroken, hosts)
    workdirs = (tmp_path / str(number) for number in itertools.count())
    workdir = next(workdirs)
    while kills:
        # Counted in lines of output, or nearly every kill would come during the imports.
        lines = chance.randrange(1, 25)
        with start(workdir, hosts) as group:
            wait_until(group[0], lambda said, n=lines: said.partition("Distil")[2].count("\n") >= n)
            time.sleep(chance.uniform(0, 0.3))
            victim = chance.choice(group)
            victim.kill()
            if was_killed := victim.wait() == -signal.SIGKILL:
                kills -= 1
                print(f"Killed host {group.index(victim)} after:", group[0].said.splitlines()[-1])
            else:
                for host in group:
                    host.ends_with(0)
        if was_killed:
            interrupted |= being_evaluated(workdir)
            continue
        assert results(workdir, interrupted) == results(unbroken, interrupted)
        workdir, interrupted = next(workdirs), set()
    finish(start, workdir, hosts)
    assert results(workdir, interrupted) == results(unbroken, interrupted)


def test_every_host_exits_by_itself_with_the_right_code(start, tmp_path):
    endless = {"steps": 10**6, "eval.every": 0, "checkpoint.best": "", "checkpoint.every": 0}
    for name, changes in [("saved", {}), ("late", {"checkpoint.grace_seconds": 0})]:
        slow = {"rollout.ignore_stop": True, "rollout.max_new_tokens": 400} if changes else {}
        with start(tmp_path / name, 2, endless | changes | slow) as group:
            wait_until(group[0], lambda said: "step 2/" in said)
            group[0 if changes else 1].terminate()
            for host in group:
                host.ends_with(143)
        assert len(list((tmp_path / name).glob("checkpoints/*"))) == (not changes)

    with start(tmp_path / "saved", 2, endless) as group:
        wait_until(group[0], lambda said: ": loss" in said)
        with start(tmp_path / "saved", 2, endless) as second_run:
            for host in second_run:
                host.ends_with(2)
                assert "still working" in host.said and "Traceback" not in host.said
        group[1].kill()
        assert group[0].wait(150) not in (0, 2, 143)
