"""The teacher scores every prefix of the responses."""

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.models.decoder import Decoder
from opd_jax.ops import head
from opd_jax.step import microbatches
from opd_jax.text.masks import TokenTables
from opd_jax.types import Prompts, Targets


@jax.named_scope("score")
def score(
    teacher: Decoder,
    prompts: Prompts,
    ids_PGT: jax.Array,
    tables: TokenTables,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> Targets:
    """Targets [P, G, ...] for the ids as they were sampled, after the teacher's own prompts."""
    prefix = teacher.read_prompts(prompts, dtype)
    teacher_head = head.make_head(teacher.head_weight_VD, tables.is_token_V, dtype)

    def score_rows(prompt_B: jax.Array, ids_BT: jax.Array) -> Targets:
        return head.top_targets(
            teacher_head,
            teacher.read_responses(prefix, prompt_B, ids_BT, dtype),
            ids_BT,
            k=min(settings.objective.k, len(tables.is_token_V)),
            temperature=settings.rollout.loss_temperature,
        )

    return microbatches.map_responses(score_rows, ids_PGT, settings.train.microbatch_tokens)
