"""Reads problems from one file, with the default settings."""

from pathlib import Path

from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.data.problem import Problem


def read(path: Path) -> list[Problem]:
    return list(loading.load(schema.Data(source=str(path))))
