"""The sampler: from logits to a token and its logprobs.

`sample` serves every setting, and skips work that no row asks for by branches inside one compiled program. On a GPU
the host waits for each such branch and loop, so `sample_unbranched` serves the same settings with none.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from pallasite.model.ops.draw_types import Logits
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.reference.draw import draw_unbranched
from pallasite.runtime.sampling import penalties
from pallasite.runtime.sampling.logprobs import logprobs_of
from pallasite.runtime.sampling.results import no_logprobs, pack_results
from pallasite.runtime.sampling.rows import SamplerLevel, SamplerRows


class SamplerInput(NamedTuple):
    """One row for each position whose next token is wanted."""

    logits: Logits  # the model's own, from which logprobs are taken
    slots: Int[Array, "rows"]
    positions: Int[Array, "rows"]
    is_live: Bool[Array, "rows"]  # the other rows are padding
    masks: UInt32[Array, "rows words"] | None = None  # a bit for each token that may be chosen
    processed_logits: Logits | None = None  # what to choose from, where a logits processor has run


def sample(
    ops: Ops, batch: SamplerInput, tables: SamplerRows, token_ids: Int[Array, "slots length"], num_known_ids: int
) -> Int[Array, "rows columns"]:
    """Within a prompt the next token is already in `token_ids`, and is only scored.

    Each branch reads its own settings out of the tables, since one handed to a branch costs a kernel of its own.
    """
    logits, positions = batch.logits, batch.positions
    rows = tables.of_slots(batch.slots)
    is_scored = positions + 1 < rows.prompt_length
    is_chosen = batch.is_live & ~is_scored

    scores = logits if batch.processed_logits is None else batch.processed_logits
    scores = penalties.ban_unknown_ids(scores, num_known_ids)
    if batch.masks is not None:
        scores = penalties.apply_masks(scores, batch.masks)

    is_adjusted = is_chosen & (rows.is_random | rows.is_biased | rows.is_penalized)
    chosen = lax.cond(
        is_adjusted.any(),
        lambda: _adjust_and_choose(ops, scores, batch, is_chosen, tables, token_ids),
        lambda: ops.argmax(scores),
    )
    tokens = jnp.where(is_scored, token_ids[batch.slots, positions + 1], chosen)
    num_top = jnp.where(batch.is_live, jnp.where(is_scored, rows.prompt_logprobs, rows.logprobs), -1)
    logprobs = _if_any(
        num_top >= 0,
        lambda: logprobs_of(ops, logits, tokens, num_top.max(), num_known_ids).packed(),
        otherwise=no_logprobs(len(logits)),
    )
    return pack_results(ops.all_finite(logits), tokens, logprobs)


def sample_unbranched(
    ops: Ops,
    batch: SamplerInput,
    tables: SamplerRows,
    token_ids: Int[Array, "slots length"],
    num_known_ids: int,
    level: SamplerLevel,
) -> Int[Array, "rows columns"]:
    """`sample`, for rows that need no more than `level`. Every row gets all that work, whatever it asks for."""
    logits, positions = batch.logits, batch.positions
    rows = tables.of_slots(batch.slots)
    scores = logits if batch.processed_logits is None else batch.processed_logits
    scores = penalties.ban_unknown_ids(scores, num_known_ids)
    if level == SamplerLevel.PLAIN:
        tokens = draw_unbranched(scores, rows.draw_settings(positions), filtered=False)
        return pack_results(ops.all_finite(logits), tokens, no_logprobs(len(tokens)))

    if batch.masks is not None:
        scores = penalties.apply_masks(scores, batch.masks)
    scores = penalties.add_biases(scores, rows, positions)
    if level == SamplerLevel.FULL:
        scores = penalties.apply_penalties(scores, rows, token_ids[batch.slots], positions)
    chosen = draw_unbranched(scores, rows.draw_settings(positions), filtered=level == SamplerLevel.FULL)

    is_scored = positions + 1 < rows.prompt_length
    tokens = jnp.where(is_scored, token_ids[batch.slots, positions + 1], chosen)
    is_reported = is_scored | (rows.logprobs >= 0)  # the host takes far longer to read a row that has logprobs
    logprobs = logprobs_of(ops, logits, tokens, None, num_known_ids).packed()
    return pack_results(ops.all_finite(logits), tokens, jnp.where(is_reported[:, None], logprobs, 0))


def _adjust_and_choose(
    ops: Ops,
    scores: Logits,
    batch: SamplerInput,
    is_chosen: Bool[Array, "rows"],
    tables: SamplerRows,
    token_ids: Int[Array, "slots length"],
) -> Int[Array, "rows"]:
    def rows() -> SamplerRows:
        """Read anew in each branch, so that a branch not taken costs nothing."""
        return tables.of_slots(batch.slots)

    positions = batch.positions
    biased = _if_any(is_chosen & rows().is_biased, lambda: penalties.add_biases(scores, rows(), positions), scores)
    penalized = _if_any(
        is_chosen & rows().is_penalized,
        lambda: penalties.apply_penalties(biased, rows(), token_ids[batch.slots], positions),
        otherwise=biased,
    )
    return lax.cond(
        (is_chosen & rows().is_random).any(),
        lambda: ops.draw(penalized, rows().draw_settings(positions)),
        lambda: ops.argmax(penalized),
    )


def _if_any(is_needed: Bool[Array, "rows"], compute: Callable[[], Array], otherwise: Array) -> Array:
    return lax.cond(is_needed.any(), compute, lambda: otherwise)
