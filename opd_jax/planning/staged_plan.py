"""`plan` for a config with stages: each training stage's plan, and the worst of them."""

import logging
from collections.abc import Mapping
from typing import Any

from opd_jax.config import schema, validation
from opd_jax.config import stages as staging
from opd_jax.config.stages import Stage, Stages
from opd_jax.models import source
from opd_jax.planning import plan, plan_text, slices

_log = logging.getLogger(__name__)

_WRITING = "It is not compiled. It needs no more memory than training on its teacher's responses."


def make(settings: schema.Settings, target: slices.Slice) -> dict[str, Any]:
    """The content of plan.json. It is the worst stage's, and `stages` has them all."""
    if not settings.stages:
        return plan.make(settings, target)
    stages, plans = staging.resolve(settings), dict[str, dict[str, Any]]()
    for name, stage in stages.items():
        if stage.command == "write":
            plans[name] = {"command": "write", "note": _WRITING}
            continue
        _log.info("Planning the stage %s.", name)
        with staging.about_stage(name):
            own = plan.make(_with_stand_ins(stage, stages), target)
        for part in filter(None, (own, own["proposal"])):
            part["layout"] = {f"stages.{name}.{key}": size for key, size in part["layout"].items()}
        plans[name] = own | {"command": "train"}
    trained = [name for name, stage in stages.items() if stage.command == "train"]
    worst = max(trained, key=lambda name: (not plans[name]["fits"], plans[name]["bytes_per_chip"]))
    return plans[worst] | {"stage": worst, "stages": plans}


def describe(whole: Mapping[str, Any]) -> str:
    if "stages" not in whole:
        return plan_text.describe(whole)
    parts = [
        f"The stage {name}\n{own.get('note') or plan_text.describe(own)}"
        for name, own in whole["stages"].items()
    ]
    misfits = ", ".join(name for name, own in whole["stages"].items() if own.get("fits") is False)
    verdict = (
        f"These stages do not fit {whole['topology']}: {misfits}."
        if misfits
        else f"Every training stage fits {whole['topology']}. The largest is {whole['stage']}."
    )
    return "\n\n".join([*parts, verdict])


def _with_stand_ins(stage: Stage, stages: Stages) -> schema.Settings:
    """A stage's export has the shapes of the model that it descends from."""
    models = {value for key, value in stage.paths().items() if key.endswith(".model")}
    taken = sorted(set(stage.references().values()))

    def stand_in(name: str) -> str:
        origin = staging.first_hand(stages, name)
        others = {staging.first_hand(stages, other) for other in taken if other != name}
        if stages[name].command == "write" or origin not in models | others:
            return origin
        # Models of one name are held once, so these other weights get another spelling of it.
        files = source.open_model(origin)
        return f"{files.weights_folder}{'/' * (taken.index(name) + 2)}"

    return validation.resolve(stage.config(stand_in))
