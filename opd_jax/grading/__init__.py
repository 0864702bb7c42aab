"""Decides whether a response is right. Nothing here imports JAX, and only workers import SymPy."""

from opd_jax.grading.attempt import Attempt, Grade, Grader, GraderError, Status
from opd_jax.grading.pool import GraderPool

__all__ = ["Attempt", "Grade", "Grader", "GraderError", "GraderPool", "Status"]
