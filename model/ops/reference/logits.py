"""The passes over a row of logits that every sampled token takes."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

ARGMAX_BLOCK = 256


def argmax(scores: Float[Array, "rows vocab"]) -> Int[Array, "rows"]:
    return jnp.argmax(scores, -1).astype(jnp.int32)


def argmax_by_blocks(scores: Float[Array, "rows vocab"]) -> Int[Array, "rows"]:
    """The same token, for a CPU. There XLA compares floats one by one, but finds the largest integer with vectors."""
    num_rows, vocab_size = scores.shape
    if vocab_size <= 4 * ARGMAX_BLOCK:
        return argmax(scores)
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    integers = np.iinfo(np.int32)
    ordered = jnp.where(bits < 0, -(bits & integers.max), bits)  # as the floats are, with both zeros equal
    padded = jnp.pad(ordered, [(0, 0), (0, -vocab_size % ARGMAX_BLOCK)], constant_values=integers.min)
    blocks = padded.reshape(num_rows, -1, ARGMAX_BLOCK)
    best = argmax(blocks.max(-1))
    return best * ARGMAX_BLOCK + argmax(blocks[jnp.arange(num_rows), best])


def all_finite(logits: Float[Array, "rows vocab"]) -> Bool[Array, "rows"]:
    return jnp.where(jnp.isfinite(logits), 0, 1).max(-1) == 0
