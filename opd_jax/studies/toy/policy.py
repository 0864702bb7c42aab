"""A small MLP maps (task, position, time) to a Gaussian over a point's next move on a line.

In shapes, N counts walks and T their steps.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.studies.toy.settings import STARTS, TARGETS, Settings

_POSITION_UNIT = 3  # Puts the targets at ±1, the range of the other two inputs.


class Dense(NamedTuple):
    weight: jax.Array
    bias: jax.Array

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return inputs @ self.weight + self.bias


class Policy(NamedTuple):
    first: Dense
    second: Dense
    output: Dense


class Gaussian(NamedTuple):
    mean: jax.Array
    sigma: jax.Array

    def log_density(self, moves: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(moves, self.mean, self.sigma)

    def kl_to(self, other: "Gaussian") -> jax.Array:
        squared_error = self.sigma**2 + (self.mean - other.mean) ** 2
        return jnp.log(other.sigma / self.sigma) + squared_error / (2 * other.sigma**2) - 0.5


def initial_policy(key: jax.Array, settings: Settings) -> Policy:
    """Returns a random walk without drift: `N(0, initial_sigma)` in every state."""
    width = settings.width
    first_key, second_key = jax.random.split(key)
    draw = jax.nn.initializers.lecun_normal()
    inverse_softplus = math.log(math.expm1(settings.initial_sigma - settings.sigma_floor))
    return Policy(
        Dense(draw(first_key, (3, width)), jnp.zeros(width)),
        Dense(draw(second_key, (width, width)), jnp.zeros(width)),
        Dense(jnp.zeros((width, 2)), jnp.array([0, inverse_softplus])),
    )


def next_move(policy: Policy, states: jax.Array, settings: Settings) -> Gaussian:
    outputs = policy.output(jnp.tanh(policy.second(jnp.tanh(policy.first(states)))))
    # REINFORCE drives sigma toward 0, and a log-ratio to such a teacher has no bound.
    return Gaussian(outputs[..., 0], settings.sigma_floor + jax.nn.softplus(outputs[..., 1]))


class Walks(NamedTuple):
    states_NT3: jax.Array
    moves_NT: jax.Array
    positions_NT: jax.Array  # After each move.


def sample_walks(
    key: jax.Array, policy: Policy, task: int | jax.Array, count: int, settings: Settings
) -> Walks:
    def step(positions_N: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, Walks]:
        time, noise_N = inputs
        features = jnp.broadcast_arrays(2.0 * task - 1, positions_N / _POSITION_UNIT, time)
        states_N3 = jnp.stack(features, axis=-1)
        gaussian = next_move(policy, states_N3, settings)
        moves_N = gaussian.mean + gaussian.sigma * noise_N
        return positions_N + moves_N, Walks(states_N3, moves_N, positions_N + moves_N)

    times_T = jnp.linspace(-1, 1, settings.horizon)
    noise_TN = jax.random.normal(key, (settings.horizon, count))
    _, walks = jax.lax.scan(step, jnp.full(count, jnp.array(STARTS)[task]), (times_T, noise_TN))
    return jax.tree.map(lambda steps: steps.swapaxes(0, 1), walks)


def final_distances(walks: Walks, task: int | jax.Array) -> jax.Array:
    return jnp.abs(walks.positions_NT[:, -1] - jnp.array(TARGETS)[task])


def log_densities(policy: Policy, walks: Walks, settings: Settings) -> jax.Array:
    return next_move(policy, walks.states_NT3, settings).log_density(walks.moves_NT)
