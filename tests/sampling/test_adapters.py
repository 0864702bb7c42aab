"""In bfloat16, the sampler follows adapters that are far smaller than the weights' rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import decoding, lora, weights
from opd_jax.models.mixer import Cursors, Room
from opd_jax.ops.paged import KVCache
from opd_jax.types import Prompts
from tests import reference, tiny

# A fraction of half a step of bfloat16 at the weights' usual size, which is 5e-4.
CHANGE = 2e-5


def test_the_logits_after_a_prompt_move_as_far_as_in_float64(tmp_path):
    folder = tiny.save_model(tmp_path, tiny.make_model("llama", vocab_size=4096).bfloat16())
    mesh, settings = sharding.make_mesh(schema.Mesh(), jax.devices()), schema.Lora(rank=4)
    before = lora.start(tiny.load_decoder(folder), settings, mesh, 0)
    random, dtype = np.random.default_rng(0), jnp.dtype(jnp.bfloat16)
    ids = random.integers(4096, size=(4096, 8))
    prompts = Prompts(ids, np.full(len(ids), 8))

    def grown(name, weight):
        return (
            CHANGE * random.normal(size=weight.shape).astype(np.float32)
            if "lora_B" in name
            else weight
        )

    after = lora.with_trainable(before, weights.map_named(grown, lora.trainable(before)))

    @jax.jit
    def logits(model):
        tables, slots = decoding.gathered_tables(model, dtype), jnp.arange(len(ids))
        # Each prompt is one page.
        (kept,), page = model.prefill(prompts, dtype), prompts.ids_PS.shape[1]
        room = Room(len(ids), len(ids), page, page, 0, dtype, "plain")
        decoder = decoding.TokenDecoder(model, tables, jnp.ones(4096, bool), dtype, room, [None])
        lanes = Cursors(slots, slots[:, None], jnp.asarray(prompts.lengths_P))
        return decoder.decode([[*map(KVCache, *kept)]], lanes, ids[:, -1])[0]

    exact = reference.load(folder).requires_grad_(False)
    was = exact(torch.tensor(ids), logits_to_keep=1).logits[:, 0]
    adapters = weights.by_name(lora.trainable(after))
    for name in (name for name in adapters if "lora_A" in name):
        changes = (
            settings.alpha / 4 * np.asarray(adapters[name.replace("_A", "_B")] @ adapters[name])
        )
        for part, change in zip(
            weights.hugging_face_names(name, after.architecture), changes, strict=True
        ):
            exact.get_parameter(part.replace("lora_A", "weight")).add_(torch.tensor(change))
    wanted = (exact(torch.tensor(ids), logits_to_keep=1).logits[:, 0] - was).numpy()

    # Rounding adds noise, so this is the share of the change that the difference holds.
    share = ((logits(after) - logits(before)) * wanted).sum() / (wanted**2).sum()
    assert share == pytest.approx(1, abs=0.15)
