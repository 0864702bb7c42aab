"""A user's own optimiser is tried out without weights, and recognised again when a run resumes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from opd_jax.config import schema
from opd_jax.errors import UserError, place_of
from opd_jax.models import lora, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.objectives.contract import source_of
from opd_jax.objectives.fingerprint import Fingerprint
from opd_jax.step import optimizer, transformations


def fingerprint(settings: schema.Settings, model: Architecture) -> dict[str, str] | None:
    """Returns None for a built-in optimiser, and raises `UserError` if the user's cannot work."""
    function = settings.optimizer.name
    if not callable(function):
        return None
    named = weights.by_name(lora.trainable(lora.attach(Decoder(model), settings.lora)))
    rate = jax.ShapeDtypeStruct((), jnp.float32)

    def init(named: Any) -> Any:
        return optimizer.transformation_state(settings.optimizer, model, named)

    def update(rate: jax.Array, gradients: Any, state: Any, named: Any) -> Any:
        return transformations.of(settings.optimizer, model, rate).update(gradients, state, named)

    with optimizer.explaining_mistakes(settings.optimizer):
        first = jax.jit(init, keep_unused=True).trace(named)
        later = jax.jit(update, keep_unused=True).trace(rate, named, first.out_info, named)
        program = "".join(x.lower(lowering_platforms=("cpu",)).as_text() for x in (first, later))
    jaxpr = later.jaxpr.jaxpr
    if not partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]:
        raise UserError(
            f"The optimiser {place_of(function)} does not use the rate that it is given, so "
            "optimizer.learning_rate and its schedule would be ignored. Pass it on, as in "
            "optax.lion(rate), and not through optax.inject_hyperparams, which keeps the first."
        )
    return Fingerprint.of(program, source_of(function))._asdict()
