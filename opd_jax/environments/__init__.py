"""Text environments for agents, played in worker processes. Nothing here imports JAX."""

from opd_jax.environments.pool import EnvironmentPool
from opd_jax.environments.protocol import Description, Environment, Observation, Situation, Turn

__all__ = ["Description", "Environment", "EnvironmentPool", "Observation", "Situation", "Turn"]
