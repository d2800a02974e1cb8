"""What changes the logits before the draw: masks, biases and penalties."""

import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from pallasite.model.ops.draw_types import Logits
from pallasite.runtime.sampling.rows import SamplerRows

MASK_WORD_BITS = 32


def ban_unknown_ids(logits: Logits, num_known_ids: int) -> Logits:
    """An embedding may have rows that the tokenizer has no token for."""
    if num_known_ids >= logits.shape[1]:
        return logits
    return jnp.where(jnp.arange(logits.shape[1]) < num_known_ids, logits, -jnp.inf)


def apply_masks(scores: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    """Ban each token whose bit is clear."""
    bits = (masks[..., None] >> jnp.arange(MASK_WORD_BITS, dtype=jnp.uint32) & 1).reshape(len(masks), -1)
    return jnp.where(bits[:, : scores.shape[1]] == 1, scores, -jnp.inf)


def add_biases(scores: Logits, rows: SamplerRows, positions: Int[Array, "rows"]) -> Logits:
    may_stop = (positions + 1 >= rows.min_length)[:, None]
    biases = jnp.where(may_stop & jnp.isinf(rows.biases), 0, rows.biases)
    return scores.at[jnp.arange(len(scores))[:, None], rows.bias_ids].add(biases, mode="drop")


def apply_penalties(
    scores: Logits, rows: SamplerRows, token_ids: Int[Array, "rows length"], positions: Int[Array, "rows"]
) -> Logits:
    """Counts come from the tokens themselves, so there is no state to restore after a preemption."""
    places = jnp.arange(token_ids.shape[1])
    past_the_vocabulary = scores.shape[1]
    seen_ids = jnp.where(places <= positions[:, None], token_ids, past_the_vocabulary)
    cells = (jnp.arange(len(scores))[:, None], seen_ids)
    is_seen = jnp.zeros(scores.shape, jnp.int32).at[cells].max(1, mode="drop") > 0
    is_generated = places >= rows.prompt_length[:, None]
    counts = jnp.zeros_like(scores).at[cells].add(is_generated, mode="drop")

    repetition = jnp.where(is_seen, rows.repetition_penalty[:, None], 1)
    scores = jnp.where(scores > 0, scores / repetition, scores * repetition)
    return scores - rows.frequency_penalty[:, None] * counts - rows.presence_penalty[:, None] * (counts > 0)
