"""This library does on-policy distillation of language models in JAX."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from opd_jax.errors import Alarmed, Stopped, UserError

if TYPE_CHECKING:
    from opd_jax.commands.evaluate import EvalResult
    from opd_jax.commands.generate import generate
    from opd_jax.config.files import default_config, load_config
    from opd_jax.doctoring.command import doctor
    from opd_jax.doctoring.findings import DoctorResult, Finding
    from opd_jax.environments import Observation, Situation
    from opd_jax.evaluation.comparison import compare
    from opd_jax.grading import Attempt
    from opd_jax.objectives.contract import LossInputs, objective
    from opd_jax.objectives.dense import token_loss
    from opd_jax.reporting.page import report, view
    from opd_jax.sources.guidance import Group, Guidance, Response
    from opd_jax.teacher_data.writing import WriteResult, write_responses
    from opd_jax.training.callbacks import Event
    from opd_jax.training.loop import TrainResult
    from opd_jax.training.stages.commands import evaluate
    from opd_jax.training.train import train

__all__ = [
    "Alarmed",
    "Attempt",
    "DoctorResult",
    "EvalResult",
    "Event",
    "Finding",
    "Group",
    "Guidance",
    "LossInputs",
    "Observation",
    "Response",
    "Situation",
    "Stopped",
    "TrainResult",
    "UserError",
    "WriteResult",
    "compare",
    "default_config",
    "doctor",
    "evaluate",
    "generate",
    "load_config",
    "objective",
    "report",
    "token_loss",
    "train",
    "view",
    "write_responses",
]
__version__ = "0.2.0"

# transformers says this as it is imported, and nothing here needs PyTorch.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not" not in str(record.msg))

# Imported on first use, so that `import opd_jax` is quick and starts no backend.
_HOMES = {
    "default_config": "opd_jax.config.files",
    "load_config": "opd_jax.config.files",
    "doctor": "opd_jax.doctoring.command",
    "DoctorResult": "opd_jax.doctoring.findings",
    "Finding": "opd_jax.doctoring.findings",
    "LossInputs": "opd_jax.objectives.contract",
    "objective": "opd_jax.objectives.contract",
    "token_loss": "opd_jax.objectives.dense",
    "report": "opd_jax.reporting.page",
    "view": "opd_jax.reporting.page",
    "Attempt": "opd_jax.grading",
    "Observation": "opd_jax.environments",
    "Situation": "opd_jax.environments",
    "compare": "opd_jax.evaluation.comparison",
    "EvalResult": "opd_jax.commands.evaluate",
    "evaluate": "opd_jax.training.stages.commands",
    "Group": "opd_jax.sources.guidance",
    "Guidance": "opd_jax.sources.guidance",
    "Response": "opd_jax.sources.guidance",
    "Event": "opd_jax.training.callbacks",
    "TrainResult": "opd_jax.training.loop",
    "train": "opd_jax.training.train",
    "WriteResult": "opd_jax.teacher_data.writing",
    "write_responses": "opd_jax.teacher_data.writing",
    "generate": "opd_jax.commands.generate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
