"""One arm of the laboratory, on the models that `make lab` has left in runs/lab.

configs/lab.py             the paper's recipe
configs/lab.py:topk_raw    any other arm of docs/lab.md

A run takes seconds, so this is a place to try a setting, `doctor` or `report`.
"""

from pathlib import Path

from ml_collections import ConfigDict

from opd_jax.errors import UserError, suggestion
from opd_jax.studies.lab import arms, protocol, site


def get_config(preset: str = "topk") -> ConfigDict:
    trained = [name for name, arm in arms.ARMS.items() if arm.trains]
    if preset not in trained:
        raise UserError(f"The lab trains no arm {preset}. {suggestion(preset, trained)}")
    lab = site.Site(Path("runs/lab"), protocol.FULL)
    config = arms.config(lab, preset, seed=1, rate=3e-3)
    config.data.holdout = 64
    config.eval.every = 20
    config.log.accuracy = config.log.tensorboard = True
    config.log.rollouts_every = 10
    return config
