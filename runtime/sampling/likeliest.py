"""The ids of a few best scores, in order, with no loop or sort and in one pass over the vocabulary.

The n best scores lie in the n blocks that have the best peaks. So those blocks are found first, in the same way, and
only their scores are compared with each other.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 16


def likeliest_ids(scores: Float[Array, "rows ids"], count: int) -> Int[Array, "rows count"]:
    """Of equal scores, the lower id comes first."""
    num_rows, num_ids = scores.shape
    if num_ids <= 2 * count * BLOCK:
        return _best_candidates(scores, jnp.broadcast_to(jnp.arange(num_ids), scores.shape), count)
    padded = jnp.pad(scores, ((0, 0), (0, -num_ids % BLOCK)), constant_values=-jnp.inf)
    best_blocks = likeliest_ids(padded.reshape(num_rows, -1, BLOCK).max(-1), count)
    ids = (best_blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(num_rows, -1)
    return _best_candidates(jnp.take_along_axis(padded, ids, 1, mode="clip"), ids, count)


def _best_candidates(
    scores: Float[Array, "rows candidates"], ids: Int[Array, "rows candidates"], count: int
) -> Int[Array, "rows count"]:
    """A candidate's place is the number of others that are ahead of it."""
    own, others = scores[:, :, None], scores[:, None]
    is_ahead = (others > own) | (others == own) & (ids[:, None] < ids[:, :, None])
    places = is_ahead.sum(-1)
    return jnp.where(places[:, None] == jnp.arange(count)[:, None], ids[:, None], 0).max(-1)
