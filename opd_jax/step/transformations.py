"""Muon, Adafactor and a user's own optimiser become optax transformations of the stacked weights.

Each takes a dictionary of weights by name, in which the layers of a kind share one array. None may
treat such an array as one tensor, so the built-in ones map over its leading axes, and a user's is
given each layer's own.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import weights
from opd_jax.models.architecture import Architecture

Named = dict[str, Any]

# A layer's projections, those of its experts, and their adapters.
_PROJECTION = re.compile(r"proj\w*\.(weight|lora_A|lora_B)$")
# Muon's Newton-Schulz iteration, with its authors' coefficients.
_COEFFICIENTS, _ITERATIONS, _LEAST_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-7
# Muon's updates are scaled to about AdamW's usual size, so that the two can share a rate.
_USUAL_RMS = 0.2


def split(settings: schema.Optimizer, named: Named) -> tuple[Named, Named]:
    """Returns the weights that AdamW moves, and those that the transformation does."""

    def is_adams(name: str) -> bool:
        return settings.name == "adamw" or (
            settings.name == "muon" and not _PROJECTION.search(name)
        )

    adams = {name: x for name, x in named.items() if is_adams(name)}
    return adams, {name: x for name, x in named.items() if name not in adams}


def of(
    settings: schema.Optimizer, model: Architecture, rate: jax.Array
) -> optax.GradientTransformation:
    if callable(settings.name):
        return _by_layer(settings.name(rate), model)
    if settings.name == "muon":
        momentum = optax.trace(settings.beta1, nesterov=True)
        direction = [momentum, optax.stateless_with_tree_map(lambda x, _: _orthogonal(x))]
    elif settings.name == "adafactor":
        direction = [_adafactor()]
    else:
        raise UserError(
            f"{settings.name} is a user's own optimiser. Set optimizer.name to that function."
        )
    decay = optax.add_decayed_weights(settings.weight_decay)
    return optax.chain(*direction, decay, optax.scale(-rate))


def placed(state: Any, named: Named, model: Architecture, mesh: Mesh) -> Any:
    """Shards a state's arrays like the weights whose names and shapes they have, or not at all."""
    places = {name: (x.shape, x.sharding.spec) for name, x in named.items()}
    for name, x in named.items():
        layers = int(weights.is_stacked(name))
        own = x.shape[layers:], jax.P(*x.sharding.spec[layers:])
        places |= dict.fromkeys(weights.hugging_face_names(name, model), own)

    def place(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        found = (places[key.key] for key in path if getattr(key, "key", None) in places)
        spec = next((spec for shape, spec in found if shape == x.shape), jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, state)


def _orthogonal(stacked: jax.Array) -> jax.Array:
    """Brings each matrix's singular values near 1. Layers take turns, which saves memory."""
    (a, b, c), (outputs, inputs) = _COEFFICIENTS, stacked.shape[-2:]

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x.mT @ x if outputs > inputs else x @ x.mT
        factor = b * gram + c * gram @ gram
        return a * x + (x @ factor if outputs > inputs else factor @ x)

    def of_layer(x: jax.Array) -> jax.Array:
        norm = jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)
        return jax.lax.fori_loop(0, _ITERATIONS, iterate, x / jnp.maximum(norm, _LEAST_NORM))

    return _USUAL_RMS * math.sqrt(max(outputs, inputs)) * jax.lax.map(of_layer, stacked)


def _adafactor() -> optax.GradientTransformation:
    """Factors and clips each layer's tensors, and each expert's, by themselves."""

    def run(method: str, name: str, tensor: jax.Array, *others: Any) -> Any:
        stacks = weights.is_stacked(name) + (".experts." in name)
        is_matrix = tensor.ndim - stacks == 2
        own = optax.chain(
            optax.scale_by_factored_rms(factored=is_matrix, min_dim_size_to_factor=0),
            optax.clip_by_block_rms(1.0),
        )
        mapped = functools.reduce(lambda f, _: jax.vmap(f), range(stacks), getattr(own, method))
        return mapped(tensor, *others)

    def update(gradients: Any, state: Any, named: Any = None) -> tuple[Named, Named]:
        updates, new_state = {}, {}
        for name, x in gradients.items():
            updates[name], new_state[name] = run("update", name, x, state[name], named[name])
        return updates, new_state

    def init(named: Any) -> Named:
        return {name: run("init", name, x) for name, x in named.items()}

    return optax.GradientTransformation(init, update)


def _by_layer(own: Any, model: Architecture) -> optax.GradientTransformation:
    """Shows a user's transformation each layer's tensors, under their Hugging Face names."""
    if not (hasattr(own, "init") and hasattr(own, "update")):
        raise TypeError(f"it returned {type(own).__name__}, and not an optax transformation")

    def apart(named: Any) -> Named:
        return {
            theirs: tensor
            for name, x in named.items()
            for theirs, tensor in zip(
                weights.hugging_face_names(name, model),
                jnp.unstack(x) if weights.is_stacked(name) else [x],
                strict=True,
            )
        }

    def update(gradients: Any, state: Any, named: Any = None) -> tuple[Named, Any]:
        given = apart(gradients)
        updates, new_state = own.update(given, state, apart(named))
        _require_alike("its updates", updates, "the gradients", given, jnp.shape)
        _require_alike("its new state", new_state, "the old", state, _form)

        def stacked(name: str) -> jax.Array:
            tensors = [updates[theirs] for theirs in weights.hugging_face_names(name, model)]
            return jnp.stack(tensors) if weights.is_stacked(name) else tensors[0]

        return {name: stacked(name) for name in gradients}, new_state

    return optax.GradientTransformation(lambda named: own.init(apart(named)), update)


def _form(array: Any) -> str:
    return f"{jax.typeof(array).dtype}{list(jnp.shape(array))}"


def _require_alike(what: str, tree: Any, other: str, wanted: Any, form: Callable[..., Any]) -> None:
    now, before = (weights.by_name(x) for x in (tree, wanted))
    for name in sorted(now.keys() | before.keys()):
        ours, theirs = (form(x[name]) if name in x else "missing" for x in (now, before))
        if ours != theirs:
            raise TypeError(f"{name or 'the array'} is {ours} in {what}, and {theirs} in {other}")
