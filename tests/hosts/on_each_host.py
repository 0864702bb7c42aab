"""What each process of test_hosts.py runs. Starting is the cost, so each makes several calls."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import opd_jax
from opd_jax import compiling
from opd_jax.data import encoding
from opd_jax.grading import GraderPool
from opd_jax.models.importing import Tensor
from opd_jax.training.trainer import Trainer
from opd_jax.workdir import lock

HOST = int(os.environ["JAX_PROCESS_ID"])
PART, FOLDER, OVERRIDES = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
notes = {"steps": [], "weights_read": 0, "tokenised": 0, "graded": 0}
before_step = {}


def count(owner, method, note, amount):
    original = getattr(owner, method)

    def counted(self, *arguments):
        result = original(self, *arguments)
        notes[note] += amount(result, *arguments)
        return result

    setattr(owner, method, counted)


def take_step(self, step, *more, original=Trainer.step):
    notes["steps"].append(step)
    if HOST == 1 and step in before_step:
        before_step.pop(step)()
    return original(self, step, *more)


def train(name, workdir, changes=None):
    try:
        config = opd_jax.load_config(overrides=OVERRIDES | (changes or {}))
        outcome = opd_jax.train(config, FOLDER / workdir).metrics
    except (opd_jax.UserError, opd_jax.Stopped) as error:
        outcome = f"{type(error).__name__}: {error}"
    (FOLDER / f"{name}.{HOST}.json").write_text(json.dumps(notes | {"outcome": outcome}))
    notes["steps"] = []


def die_after_the_checkpoint():
    while not (FOLDER / "killed/checkpoints/2").exists():
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


sys.modules["torch"] = None  # transformers would spend seconds on importing it.
Trainer.step = take_step
count(Tensor, "read", "weights_read", lambda array, *_: array.size)
count(encoding, "prompts", "tokenised", lambda ids, _: len(ids))
count(GraderPool, "submit", "graded", lambda _, attempts: len(attempts))

# Every call has the same step, and several CPU processes have no cache on disk.
with compiling.keeping_programs():
    if PART == "first":
        train("unbroken", "unbroken")
        before_step[4] = die_after_the_checkpoint
        train("killed", "killed")
    else:
        before_step[3] = lambda: os.kill(os.getpid(), signal.SIGTERM)
        train("stopped", "killed")
        train("resumed", "killed")
        train("no_data", "new", {"data.source": "missing.jsonl"} if HOST else {})
        train("other_data", "new", {"data.source": "builtin:sums"} if HOST else {})
        train("other_seed", "new", {"seed": HOST})
        lock.SHARING_SECONDS = 0.2
        train("unshared", f"disk{HOST}")
