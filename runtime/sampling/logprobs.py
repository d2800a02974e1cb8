"""Logprobs and ranks, from the model's own logits."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallasite.model.ops.draw_types import Logits
from pallasite.model.ops.fixed_order import row_sums
from pallasite.model.ops.reference import Ops
from pallasite.runtime.config.sampling_params import MAX_LOGPROBS
from pallasite.runtime.sampling.likeliest import likeliest_ids
from pallasite.runtime.sampling.results import LogprobRows

SHORT_ROW = 4096


def logprobs_of(
    ops: Ops, logits: Logits, tokens: Int[Array, "rows"], num_top: Int[Array, ""] | None, num_known_ids: int
) -> LogprobRows:
    """Of the given tokens, and of the `num_top` likeliest. Ids that the tokenizer lacks take no rank.

    With no `num_top` it reports the most that a request may ask for, which takes no loop.
    """
    ids = jnp.arange(logits.shape[1])
    is_known = ids < num_known_ids
    peak = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - peak)
    # On a CPU, XLA orders the sum of a short row by the bucket, which would change its last bit.
    log_total = jnp.log(row_sums(weights) if len(ids) <= SHORT_ROW else weights.sum(-1, keepdims=True))

    def ranks_behind(token: Int[Array, "rows 1"]) -> Bool[Array, "rows vocab"]:
        logit = jnp.take_along_axis(logits, token, 1, mode="clip")
        return (logits < logit) | (logits == logit) & (ids > token)

    def add_next_likeliest(place: Int[Array, ""], top_ids: Int[Array, "rows top"]) -> Int[Array, "rows top"]:
        is_left = is_known & ((place == 0) | ranks_behind(top_ids[:, place - 1, None]))
        return top_ids.at[:, place].set(ops.argmax(jnp.where(is_left, logits, -jnp.inf)))

    if num_top is None:
        top_ids = likeliest_ids(logits[:, :num_known_ids], MAX_LOGPROBS)
    else:
        top_ids = lax.fori_loop(0, num_top, add_next_likeliest, jnp.zeros((len(logits), MAX_LOGPROBS), jnp.int32))
    reported_ids = jnp.concatenate([tokens[:, None], top_ids], axis=1)
    reported_logits = jnp.take_along_axis(logits, reported_ids, 1, mode="clip")
    ranks_ahead = is_known & ~ranks_behind(tokens[:, None]) & (ids != tokens[:, None])
    return LogprobRows(1 + ranks_ahead.sum(-1, keepdims=True), reported_logits - peak - log_total, top_ids)
