"""The draw: a token is the argmax of its score plus Gumbel noise, a hash of the seed, the position and the token id."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.model.ops.draw_types import DrawSettings, Logits
from pallasite.model.ops.reference.filters import Floor, min_p_floor, top_k_floor, top_p_floor
from pallasite.model.ops.reference.logits import argmax, argmax_by_blocks


class _Candidates(NamedTuple):
    tokens: Int[Array, "rows"]
    is_outside: Bool[Array, "rows"]  # of the nucleus


def draw(scores: Logits, settings: DrawSettings) -> Int[Array, "rows"]:
    """Its loops and branches skip the work that no row asks for."""
    is_random = settings.temperature > 0
    scores = _apply_temperature(scores, settings)
    top_k = jnp.where(is_random, settings.top_k, 0)
    floor = jnp.maximum(min_p_floor(settings.min_p), top_k_floor(scores, top_k, unrolled=False))
    noisy = _add_noise(scores, floor, settings)
    drawn = argmax_by_blocks(noisy)
    has_top_p = is_random & (settings.top_p < 1)
    return lax.cond(
        has_top_p.any(), lambda: _redraw_within_top_p(drawn, scores, noisy, settings.top_p, has_top_p), lambda: drawn
    )


def draw_unbranched(scores: Logits, settings: DrawSettings, filtered: bool) -> Int[Array, "rows"]:
    """The same tokens, with no loop or branch. Unless `filtered`, it leaves out `top_k` and `top_p`."""
    scores = _apply_temperature(scores, settings)
    floor = min_p_floor(settings.min_p)
    if filtered:
        floor = jnp.maximum(floor, top_k_floor(scores, settings.top_k, unrolled=True))
        floor = jnp.maximum(floor, top_p_floor(scores, floor, settings.top_p))
    # One reduction is one launch, where `argmax_by_blocks` takes several.
    return argmax(_add_noise(scores, floor, settings))


def _apply_temperature(scores: Logits, settings: DrawSettings) -> Logits:
    """The peak goes to zero first, so that a tiny temperature sends the others to minus infinity and not to NaN."""
    temperature = jnp.where(settings.temperature > 0, settings.temperature, 1)
    return (scores - scores.max(-1, keepdims=True)) / temperature[:, None]


def _add_noise(scores: Logits, floor: Floor, settings: DrawSettings) -> Logits:
    """Scores below the floor are banned."""
    is_random = settings.temperature > 0
    noise = jnp.where(is_random[:, None], gumbel_noise(settings.key, settings.positions, scores.shape[1]), 0)
    return jnp.where(scores >= floor[:, None], scores + noise, -jnp.inf)


def _redraw_within_top_p(
    drawn: Int[Array, "rows"],
    scores: Logits,
    noisy: Logits,
    top_p: Float[Array, "rows"],
    limited: Bool[Array, "rows"],
) -> Int[Array, "rows"]:
    """A token is outside the nucleus if likelier ones already fill it; then the winner is among those likelier ones.

    The noise stays the same, so this ends on the argmax over the nucleus, most often at the first look.
    """
    weights = jnp.where(noisy > -jnp.inf, jnp.exp(scores), 0)
    nucleus_weight = top_p * weights.sum(-1)

    def likelier_than(tokens: Int[Array, "rows"]) -> Bool[Array, "rows vocab"]:
        return scores > jnp.take_along_axis(scores, tokens[:, None], 1)

    def judged(tokens: Int[Array, "rows"]) -> _Candidates:
        weight_ahead = jnp.where(likelier_than(tokens), weights, 0).sum(-1)
        return _Candidates(tokens, limited & (weight_ahead > 0) & (weight_ahead >= nucleus_weight))

    def redraw(candidates: _Candidates) -> _Candidates:
        redrawn = argmax_by_blocks(jnp.where(likelier_than(candidates.tokens), noisy, -jnp.inf))
        return judged(jnp.where(candidates.is_outside, redrawn, candidates.tokens))

    return lax.while_loop(lambda candidates: candidates.is_outside.any(), redraw, judged(drawn)).tokens


def gumbel_noise(key: UInt32[Array, "rows 2"], positions: Int[Array, "rows"], vocab_size: int) -> Logits:
    """`jax.random` would cost a CPU a millisecond a row."""
    first = _mix(key[:, :1] ^ _mix(positions[:, None].astype(jnp.uint32) + key[:, 1:]))
    second = _mix(first ^ key[:, 1:]) + key[:, :1]
    bits = _mix(_mix(jnp.arange(vocab_size, dtype=jnp.uint32) + first) ^ second)
    # Small values give the large noise that picks rare tokens, and floats are finest near zero.
    uniform = jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer: every bit in reaches every bit out."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
