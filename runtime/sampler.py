"""Choosing tokens on the device, exactly, with no sort of the vocabulary.

A token is the argmax of its logit plus Gumbel noise, and the noise is a hash of the seed, the position and the
token id. In `sample`, work that no row of a batch asks for is skipped, by branches inside one compiled program.
On a GPU the host waits for every such branch and loop, so `sample_straight` serves the common settings with none.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.model.ops.fixed_order import row_sums
from pallasite.runtime.sampling_params import MAX_BIASES, MAX_LOGPROBS, MAX_STOPS, SamplingParams

BIAS_ROOM = MAX_BIASES + 2 * MAX_STOPS  # for a request's biases, its stop tokens and the model's
RESULT_WIDTH = 3 + 2 * MAX_LOGPROBS
LOWEST = float(np.finfo(np.float32).min)
DIGIT_BITS = 4  # of a threshold, settled by one pass over the vocabulary

Logits = Float[Array, "rows vocab"]


class Demand(IntEnum):
    """How much of the sampler a request needs. Each level includes those before it."""

    PLAIN = 0  # greedy, temperature and min_p
    FILTERED = 1  # top_k and top_p
    FULL = 2  # biases, penalties, grammars and logprobs

    @classmethod
    def of(cls, params: SamplingParams) -> "Demand":
        penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        reported = params.logprobs is not None or params.prompt_logprobs is not None
        if penalized or reported or params.logit_bias or params.min_tokens or params.structured_outputs:
            return cls.FULL
        return cls.FILTERED if params.temperature and ((params.top_k or 0) > 0 or params.top_p != 1) else cls.PLAIN


class Settings(NamedTuple):
    """Sampling settings, with one row for each slot or for each token to be sampled."""

    key: UInt32[Array, "rows 2"]
    temperature: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    top_k: Int[Array, "rows"]  # 0 keeps all
    top_p: Float[Array, "rows"]
    presence_penalty: Float[Array, "rows"]
    frequency_penalty: Float[Array, "rows"]
    repetition_penalty: Float[Array, "rows"]
    prompt_length: Int[Array, "rows"]
    min_length: Int[Array, "rows"]  # stop tokens are banned until the sequence is this long
    logprobs: Int[Array, "rows"]  # -1 for none
    prompt_logprobs: Int[Array, "rows"]
    bias_ids: Int[Array, "rows room"]  # padded with ids past the vocabulary
    biases: Float[Array, "rows room"]  # minus infinity marks a stop token


class Sampled(NamedTuple):
    """One row of `sample`'s result, on the host."""

    token: int
    rank: int
    logprob: float
    top: list[tuple[int, float]]

    @property
    def finite(self) -> bool:
        return self.token >= 0


def read_results(results: Int[np.ndarray, "rows result"]) -> list[Sampled]:
    floats, rows = results.view(np.float32), []
    for index, (token, rank) in enumerate(results[:, :2].tolist()):
        if not rank:  # no logprobs were asked for
            rows.append(Sampled(token, 0, 0.0, []))
            continue
        logprob, *top_logprobs = floats[index, 2 : 3 + MAX_LOGPROBS].tolist()
        top_ids = results[index, 3 + MAX_LOGPROBS :].tolist()
        rows.append(Sampled(token, rank, logprob, list(zip(top_ids, top_logprobs, strict=True))))
    return rows


def sample(
    logits: Logits,
    settings: Settings,
    history: Int[Array, "slots length"],
    slots: Int[Array, "rows"],
    positions: Int[Array, "rows"],
    live: Bool[Array, "rows"],
    samplable: int,
    masks: UInt32[Array, "rows words"] | None = None,
    processed: Logits | None = None,
) -> Int[Array, "rows result"]:
    """For each row, the token that follows `positions` (-1 if the logits are not finite), and its logprobs.

    Within a prompt that token is already known, and is only scored. Ids from `samplable` on are never chosen,
    nor those whose bit in `masks` is clear. If there are `processed` logits, the choice is made from those.
    """
    scoring = positions + 1 < settings.prompt_length
    choosing = live & ~scoring
    scores = jnp.where(jnp.arange(logits.shape[1]) < samplable, logits if processed is None else processed, -jnp.inf)
    if masks is not None:
        bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)
        scores = jnp.where(bits[:, : logits.shape[1]] == 1, scores, -jnp.inf)
    biased = settings.bias_ids[:, 0] < logits.shape[1]
    penalized = (
        (settings.presence_penalty != 0) | (settings.frequency_penalty != 0) | (settings.repetition_penalty != 1)
    )

    def adjusted_choice() -> Int[Array, "rows"]:
        adjusted = _if_any(choosing & biased, lambda: _add_biases(scores, settings, positions), scores)
        penalize = lambda: _penalize(adjusted, settings, history[slots], positions)  # noqa: E731
        adjusted = _if_any(choosing & penalized, penalize, adjusted)
        return lax.cond(drawing.any(), lambda: _draw(adjusted, settings, positions, drawing), lambda: _argmax(adjusted))

    drawing = choosing & (settings.temperature > 0)
    chosen = lax.cond((drawing | choosing & (biased | penalized)).any(), adjusted_choice, lambda: _argmax(scores))
    tokens = jnp.where(scoring, history[slots, positions + 1], chosen)
    wanted = jnp.where(live, jnp.where(scoring, settings.prompt_logprobs, settings.logprobs), -1)
    no_logprobs = jnp.zeros((len(logits), RESULT_WIDTH - 1), jnp.int32)
    logprobs = _if_any(wanted >= 0, lambda: _logprobs(logits, tokens, wanted.max(), samplable), no_logprobs)
    return _results(logits, tokens, logprobs)


def sample_straight(
    logits: Logits, settings: Settings, positions: Int[Array, "rows"], samplable: int, filtered: bool
) -> Int[Array, "rows result"]:
    """`sample`, for rows whose demand is plain, or at most filtered."""
    drawing = settings.temperature > 0
    scaled, floor = _scale(jnp.where(jnp.arange(logits.shape[1]) < samplable, logits, -jnp.inf), settings, drawing)
    if filtered:
        top_k = _floor_holding(scaled, jnp.ones_like(scaled), settings.top_k.astype(jnp.float32))
        floor = jnp.where(settings.top_k > 0, jnp.maximum(floor, top_k), floor)
        weights = jnp.where(scaled >= floor[:, None], jnp.exp(scaled), 0)
        top_p = _floor_holding(scaled, weights, settings.top_p * weights.sum(-1))
        floor = jnp.where(settings.top_p < 1, jnp.maximum(floor, top_p), floor)
    tokens = _argmax(_add_noise(scaled, floor, settings, positions, drawing))
    return _results(logits, tokens, jnp.zeros((len(logits), RESULT_WIDTH - 1), jnp.int32))


def _floor_holding(scaled: Logits, weights: Logits, needed: Float[Array, "rows"]) -> Float[Array, "rows"]:
    """The highest floor that leaves `needed` weight, found a few bits of its float at a time."""
    distances = lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32)[:, None]  # below the peak, in their order
    found = jnp.zeros(len(scaled), jnp.uint32)
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        limits = found[:, None] + (np.arange(1, 2**DIGIT_BITS, dtype=np.uint32) << shift)
        held = jnp.where(distances < limits[..., None], weights[:, None], 0).sum(-1)
        found += (held < needed[:, None]).sum(-1, dtype=jnp.uint32) << shift
    return -lax.bitcast_convert_type(jnp.minimum(found, np.float32(-LOWEST).view(np.uint32)), jnp.float32)


def _results(
    logits: Logits, tokens: Int[Array, "rows"], logprobs: Int[Array, "rows columns"]
) -> Int[Array, "rows result"]:
    finite = jnp.where(jnp.isfinite(logits), 0, 1).max(-1) == 0
    return jnp.concatenate([jnp.where(finite, tokens, -1)[:, None], logprobs], axis=1)


def _if_any(needed: Bool[Array, "rows"], compute: Callable[[], Array], otherwise: Array) -> Array:
    return lax.cond(needed.any(), compute, lambda: otherwise)


def _argmax(scores: Logits) -> Int[Array, "rows"]:
    return jnp.argmax(scores, -1).astype(jnp.int32)


def _add_biases(scores: Logits, settings: Settings, positions: Int[Array, "rows"]) -> Logits:
    may_stop = (positions + 1 >= settings.min_length)[:, None]
    biases = jnp.where(may_stop & jnp.isinf(settings.biases), 0, settings.biases)
    return scores.at[jnp.arange(len(scores))[:, None], settings.bias_ids].add(biases, mode="drop")


def _penalize(
    scores: Logits, settings: Settings, history: Int[Array, "rows length"], positions: Int[Array, "rows"]
) -> Logits:
    """Counts come from the tokens themselves, so there is no state to restore after a preemption."""
    places = jnp.arange(history.shape[1])
    seen_ids = jnp.where(places <= positions[:, None], history, scores.shape[1])
    at = (jnp.arange(len(scores))[:, None], seen_ids)
    seen = jnp.zeros(scores.shape, jnp.int32).at[at].max(1, mode="drop") > 0
    counts = jnp.zeros_like(scores).at[at].add(places >= settings.prompt_length[:, None], mode="drop")
    repetition = jnp.where(seen, settings.repetition_penalty[:, None], 1)
    scores = jnp.where(scores > 0, scores / repetition, scores * repetition)
    return scores - settings.frequency_penalty[:, None] * counts - settings.presence_penalty[:, None] * (counts > 0)


def _draw(
    scores: Logits, settings: Settings, positions: Int[Array, "rows"], drawing: Bool[Array, "rows"]
) -> Int[Array, "rows"]:
    scaled, floor = _scale(scores, settings, drawing)
    floor = _raise_to_top_k(scaled, floor, jnp.where(drawing, settings.top_k, 0))
    noisy = _add_noise(scaled, floor, settings, positions, drawing)
    chosen, limited = _argmax(noisy), drawing & (settings.top_p < 1)
    return _if_any(limited, lambda: _redraw_within_top_p(chosen, scaled, noisy, settings.top_p, limited), chosen)


def _scale(scores: Logits, settings: Settings, drawing: Bool[Array, "rows"]) -> tuple[Logits, Float[Array, "rows"]]:
    """Scores over the temperature, with their peak at zero, and the floor that `min_p` puts under them."""
    # The peak is subtracted first, so that a tiny temperature sends the others to minus infinity, not to NaN.
    scaled = (scores - scores.max(-1, keepdims=True)) / jnp.where(drawing, settings.temperature, 1)[:, None]
    return scaled, jnp.maximum(jnp.log(settings.min_p), LOWEST)


def _add_noise(
    scaled: Logits,
    floor: Float[Array, "rows"],
    settings: Settings,
    positions: Int[Array, "rows"],
    drawing: Bool[Array, "rows"],
) -> Logits:
    noise = jnp.where(drawing[:, None], gumbel_noise(settings.key, positions, scaled.shape[1]), 0)
    return jnp.where(scaled >= floor[:, None], scaled + noise, -jnp.inf)


def _raise_to_top_k(scaled: Logits, floor: Float[Array, "rows"], top_k: Int[Array, "rows"]) -> Float[Array, "rows"]:
    """A floor that leaves the `top_k` best scores and their ties, by bisecting the floats' bit patterns."""

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        too_few, enough = bounds  # as distances below the peak
        middle = too_few + (enough - too_few) // 2
        kept = (scaled >= -lax.bitcast_convert_type(middle, jnp.float32)[:, None]).sum(-1)
        open = enough - too_few > 1
        too_few = jnp.where(open & (kept <= top_k), middle - (kept == top_k), too_few)
        return too_few, jnp.where(open & (kept >= top_k), middle, enough)

    enough = lax.bitcast_convert_type(jnp.abs(floor), jnp.int32)
    bounds = jnp.where(top_k > 0, -1, enough - 1), enough
    _, enough = lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), narrow, bounds)
    return -lax.bitcast_convert_type(enough, jnp.float32)


def _redraw_within_top_p(
    chosen: Int[Array, "rows"], scaled: Logits, noisy: Logits, top_p: Float[Array, "rows"], limited: Bool[Array, "rows"]
) -> Int[Array, "rows"]:
    """A token is outside the nucleus if likelier ones already fill it; then the winner is among those likelier ones.

    The noise stays the same, so this ends on the argmax over the nucleus, most often at the first look.
    """
    weights = jnp.where(noisy > -jnp.inf, jnp.exp(scaled), 0)
    nucleus_weight = top_p * weights.sum(-1)

    def likelier_than(tokens: Int[Array, "rows"]) -> Bool[Array, "rows vocab"]:
        return scaled > jnp.take_along_axis(scaled, tokens[:, None], 1)

    def is_outside(tokens: Int[Array, "rows"]) -> Bool[Array, "rows"]:
        ahead = jnp.where(likelier_than(tokens), weights, 0).sum(-1)
        return limited & (ahead > 0) & (ahead >= nucleus_weight)

    def redraw(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, outside = state
        tokens = jnp.where(outside, _argmax(jnp.where(likelier_than(tokens), noisy, -jnp.inf)), tokens)
        return tokens, is_outside(tokens)

    return lax.while_loop(lambda state: state[1].any(), redraw, (chosen, is_outside(chosen)))[0]


def gumbel_noise(key: UInt32[Array, "rows 2"], positions: Int[Array, "rows"], vocab: int) -> Logits:
    """`jax.random` would cost a CPU a millisecond a row."""
    first = _mix(key[:, :1] ^ _mix(positions[:, None].astype(jnp.uint32) + key[:, 1:]))
    second = _mix(first ^ key[:, 1:]) + key[:, :1]
    bits = _mix(_mix(jnp.arange(vocab, dtype=jnp.uint32) + first) ^ second)
    # Small values give the large noise that picks rare tokens, and floats are finest near zero.
    uniform = jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer: every bit in reaches every bit out."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _logprobs(
    logits: Logits, tokens: Int[Array, "rows"], count: Int[Array, ""], samplable: int
) -> Int[Array, "rows columns"]:
    """Each token's rank and logprob, then the logprobs and the ids of the `count` likeliest."""
    ids = jnp.arange(logits.shape[1])
    peak = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - peak)
    # On a CPU, XLA orders the sum of a short row by the bucket, which would change its last bit.
    log_total = jnp.log(row_sums(weights) if len(ids) <= 4096 else weights.sum(-1, keepdims=True))

    def behind(token: Int[Array, "rows 1"]) -> Bool[Array, "rows vocab"]:
        own = jnp.take_along_axis(logits, token, 1, mode="clip")
        return (logits < own) | (logits == own) & (ids > token)

    def add_next(place: Int[Array, ""], top: Int[Array, "rows most"]) -> Int[Array, "rows most"]:
        left = (ids < samplable) & ((place == 0) | behind(top[:, place - 1, None]))
        return top.at[:, place].set(_argmax(jnp.where(left, logits, -jnp.inf)))

    top = lax.fori_loop(0, count, add_next, jnp.zeros((len(logits), MAX_LOGPROBS), jnp.int32))
    picked = jnp.take_along_axis(logits, jnp.concatenate([tokens[:, None], top], axis=1), 1, mode="clip")
    ahead = ~behind(tokens[:, None]) & (ids != tokens[:, None])
    rank = 1 + (ahead & (ids < samplable)).sum(-1, keepdims=True)
    return jnp.concatenate([rank, lax.bitcast_convert_type(picked - peak - log_total, jnp.int32), top], axis=1)
