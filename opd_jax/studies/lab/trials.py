"""One arm from start to end: its learning rate is chosen, and then its seeds are run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opd_jax import storage
from opd_jax.studies.lab import arms, measuring, site
from opd_jax.training import loop


def run(lab: site.Site, name: str) -> None:
    """Writes the arm's result. Whatever has finished before is not run again."""
    _once(lab.result(name), lambda: _whole_arm(lab, name))


def _whole_arm(lab: site.Site, name: str) -> dict[str, Any]:
    rates = lab.protocol.rates if arms.ARMS[name].trains else ()
    tried = {rate: _trial(lab, name, site.TUNING_SEED, rate) for rate in rates}
    best = max(rates, key=lambda rate: (tried[rate]["accuracy"], -rate), default=0)
    return {
        "rate": best,
        "validation": [{"rate": rate} | scores for rate, scores in tried.items()],
        "seeds": [_trial(lab, name, seed, best) for seed in range(1, lab.protocol.seeds + 1)],
    }


def _trial(lab: site.Site, name: str, seed: int, rate: float) -> dict[str, Any]:
    arm, folder = arms.ARMS[name], lab.run(name, seed, rate)

    def measure() -> dict[str, Any]:
        if not arm.trains:
            return measuring.scores(lab, arm, lab.model(arm.student), seed, folder / "scores")
        config = arms.config(lab, name, seed, rate)
        export = loop.train(config, folder).export_path
        scores = measuring.scores(lab, arm, export, seed, folder / "scores")
        if seed == site.TUNING_SEED:
            return scores
        gradients = measuring.first_gradients(config, folder, lab.protocol.gradient_batches)
        return scores | measuring.spread(gradients)

    return _once(folder / "result.json", measure)


def _once(path: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        storage.write_whole(path, json.dumps(storage.strict(make()), indent=2))
    return json.loads(path.read_text())
