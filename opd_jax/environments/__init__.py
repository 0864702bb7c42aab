"""Plays text environments for agents in worker processes. Nothing here imports JAX."""

from opd_jax.environments.pool import EnvironmentPool
from opd_jax.environments.protocol import Description, Observation, Situation, Turn

__all__ = ["Description", "EnvironmentPool", "Observation", "Situation", "Turn"]
