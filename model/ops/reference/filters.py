"""`min_p`, `top_k` and `top_p`, each as a floor under the scores. Sorting would cost a CPU a whole int4 step.

The scores here have their peak at zero. The bits of a score's size, read as an integer, then grow with its distance
below the peak, so a floor can be found a digit at a time, with one pass over the vocabulary for each.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Num, UInt32

from pallasite.model.ops.draw_types import Logits

LOWEST = float(np.finfo(np.float32).min)
FLOAT_BITS = 32
# A GPU pays for each pass, and the host waits for each test of a loop. A CPU pays for each comparison.
UNROLLED_DIGIT_BITS, LOOPED_DIGIT_BITS = 4, 1

Floor = Float[Array, "rows"]


class _Search(NamedTuple):
    settled_digits: UInt32[Array, "rows"]
    num_open_bits: UInt32[Array, ""]
    is_exact: Bool[Array, "rows"]  # with all open bits set, the floor leaves just what is needed


def min_p_floor(min_p: Float[Array, "rows"]) -> Floor:
    return jnp.maximum(jnp.log(min_p), LOWEST)


def top_k_floor(scores: Logits, top_k: Int[Array, "rows"], unrolled: bool) -> Floor:
    """Leaves the `top_k` best scores and their ties; 0 leaves all."""
    floor = _floor_leaving(top_k, scores, weights=jnp.int32(1), unrolled=unrolled)
    return jnp.where(top_k > 0, floor, LOWEST)


def top_p_floor(scores: Logits, floor: Floor, top_p: Float[Array, "rows"]) -> Floor:
    """Leaves the nucleus of what lies above `floor`."""
    scores = jnp.where(scores >= floor[:, None], scores, -jnp.inf)
    weights = jnp.exp(scores)
    nucleus_floor = _floor_leaving(top_p * weights.sum(-1), scores, weights[:, None], unrolled=True)
    return jnp.where(top_p < 1, nucleus_floor, LOWEST)


def _floor_leaving(needed: Num[Array, "rows"], scores: Logits, weights: Num[Array, "..."], unrolled: bool) -> Floor:
    """A floor that leaves the fewest best scores whose weights add up to `needed`."""
    distances = lax.bitcast_convert_type(jnp.abs(scores), jnp.uint32)[:, None]
    digit_bits = UNROLLED_DIGIT_BITS if unrolled else LOOPED_DIGIT_BITS

    def settle_digit(search: _Search) -> _Search:
        shift = search.num_open_bits - digit_bits
        limits = search.settled_digits[:, None] + (jnp.arange(1, 2**digit_bits, dtype=jnp.uint32) << shift)
        left = jnp.where(distances < limits[..., None], weights, 0).sum(-1)
        digit = (left < needed[:, None]).sum(-1, dtype=jnp.uint32)
        is_exact = search.is_exact | (left == needed[:, None]).any(-1)
        return _Search(search.settled_digits + (digit << shift), shift, is_exact)

    def is_open(search: _Search) -> Bool[Array, ""]:
        return ~search.is_exact.all() & (search.num_open_bits > 0)

    search = _Search(jnp.zeros(len(scores), jnp.uint32), jnp.uint32(FLOAT_BITS), is_exact=needed == 0)
    if unrolled:
        for _ in range(FLOAT_BITS // digit_bits):
            # Behind a barrier the passes are all alike, so XLA compiles their kernels once.
            search = settle_digit(lax.optimization_barrier(search))
    else:
        search = lax.while_loop(is_open, settle_digit, search)
    open_bits = (jnp.uint32(1) << search.num_open_bits) - 1
    distance = jnp.minimum(search.settled_digits | open_bits, np.float32(-LOWEST).view(np.uint32))
    return -lax.bitcast_convert_type(distance, jnp.float32)
