"""Turns `data.source` into problems."""

import re
from pathlib import Path

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.tasks import builtin, jsonl
from opd_jax.tasks.problem import Problem


def load(settings: schema.Data) -> list[Problem]:
    """The source's problems, each inside `data.template`."""
    source = settings.source
    fix = "Set it to a local JSONL file of prompts, or to builtin:word_problems for a trial."
    if not source:
        raise UserError(f"data.source is empty. {fix}")
    if source.startswith("builtin:"):
        problems = builtin.generate(source.removeprefix("builtin:"))
    elif re.match(r"[a-z]{2,}:", source) and not Path(source).exists():
        raise UserError(f"data.source is {source}, a kind of source that is not supported. {fix}")
    else:
        problems = jsonl.read(Path(source).expanduser())
    return [problem.with_template(settings.template) for problem in problems]
