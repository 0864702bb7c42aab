"""In a mixture of experts, a router sends each token through a few of many small MLPs.

Every expert is split over the mesh as a dense MLP is. So a device keeps its own tokens, and its
work does not depend on how evenly they are routed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from opd_jax import sharding
from opd_jax.models.architecture import Architecture
from opd_jax.models.layers import ACTIVATIONS, KEPT, MLP, Declare, Inputs, Joined, Linear
from opd_jax.ops.grouped import Groups

# How the name of a router's weight ends.
ROUTER = ".mlp.gate.weight"


class Routing(NamedTuple):
    """These are sums over some positions, for each of the E experts."""

    choices_E: jax.Array
    probabilities_E: jax.Array


class _Bank(nnx.Module):
    def __init__(self, declare: Declare, count: int, width: int, model_width: int) -> None:
        self.gate_proj, self.up_proj = (
            Linear(declare, (count, width, model_width), (None, "mlp", "width")) for _ in range(2)
        )
        self.down_proj = Linear(declare, (count, model_width, width), (None, "width", "mlp"))


class Experts(nnx.Module):
    def __init__(self, declare: Declare, model: Architecture) -> None:
        assert model.experts
        self.sizes = model.experts
        self.activation = model.activation
        shared = model.experts.shared_width
        self.gate = Linear(declare, (self.sizes.count, model.width), (None, "width"))
        self.experts = _Bank(declare, self.sizes.count, self.sizes.width, model.width)
        self.shared_expert = MLP(declare, model, shared) if shared else None
        self.shared_expert_gate = (
            Linear(declare, (1, model.width), (None, "width")) if shared else None
        )

    def inputs(self) -> Inputs:
        return self.shared_expert.inputs() if self.shared_expert else []

    def __call__(
        self,
        hidden_BTD: jax.Array,
        joined: Joined | None,
        is_real_BT: jax.Array,
        is_counted_BT: jax.Array,
    ) -> tuple[jax.Array, Routing]:
        """Padding and idle slots go to no expert."""
        sizes, bank = self.sizes, self.experts
        probabilities_BTE = jax.nn.softmax(self.gate(hidden_BTD, jnp.dtype(jnp.float32)))
        top_k = sharding.by_shard(lambda x_BTE: jax.lax.top_k(x_BTE, sizes.active)[1])
        # Kept, since a second computation could round a near tie the other way.
        expert_BTK = checkpoint_name(top_k(jax.lax.stop_gradient(probabilities_BTE)), KEPT)
        is_chosen_BTKE = expert_BTK[..., None] == jnp.arange(sizes.count)
        weights_BTK = jnp.where(is_chosen_BTKE, probabilities_BTE[:, :, None], 0).sum(-1)
        if sizes.renormalises:
            weights_BTK /= weights_BTK.sum(-1, keepdims=True)

        routed = functools.partial(_on_device, self.activation)
        if mesh := sharding.current():
            rows, mlp = sharding.partition(mesh, (len(hidden_BTD), sizes.width), ("rows", "mlp"))
            routed = jax.shard_map(  # type: ignore[assignment]
                routed,
                in_specs=(*[jax.P(rows)] * 3, *[jax.P(None, mlp)] * 2, jax.P(None, None, mlp)),
                out_specs=jax.P(mlp, rows),
                check_vma=False,
            )
        output_BTD = routed(
            hidden_BTD,
            sharding.constrain(jnp.where(is_real_BT[..., None], expert_BTK, sizes.count), "rows"),
            weights_BTK,
            *(
                own.matrix(hidden_BTD.dtype)
                for own in (bank.gate_proj, bank.up_proj, bank.down_proj)
            ),
        )
        output_BTD = jax.lax.reduce_sum(output_BTD, (0,))
        if self.shared_expert and self.shared_expert_gate:
            share_BT1 = jax.nn.sigmoid(self.shared_expert_gate(hidden_BTD))
            output_BTD += share_BT1 * self.shared_expert(hidden_BTD, joined)
        counted = (is_chosen_BTKE.sum(2, jnp.float32), probabilities_BTE)
        return output_BTD, Routing(
            *(x.sum((0, 1), where=is_counted_BT[..., None]) for x in counted)
        )


def _on_device(
    activation: str,
    hidden_BTD: jax.Array,
    expert_BTK: jax.Array,
    weights_BTK: jax.Array,
    gate_EFD: jax.Array,
    up_EFD: jax.Array,
    down_EDF: jax.Array,
) -> jax.Array:
    """Returns this device's term of the sum over the experts' widths, [1, B, T, D]."""
    hidden_MD, expert_MK, weights_MK = (
        jax.lax.collapse(x, 0, 2) for x in (hidden_BTD, expert_BTK, weights_BTK)
    )
    groups = Groups.of(expert_MK, len(gate_EFD))
    inputs_YD = groups.spread(hidden_MD)
    gate, up = (checkpoint_name(groups.product(inputs_YD, x), KEPT) for x in (gate_EFD, up_EFD))
    # Weighted before the last product, whose result the backward pass then does not need.
    gated_YF = ACTIVATIONS[activation](gate) * up * groups.of_choices(weights_MK)
    outputs_MKD = groups.collect(groups.product(gated_YF.astype(gate.dtype), down_EDF))
    return outputs_MKD.sum(1).reshape(1, *hidden_BTD.shape)
