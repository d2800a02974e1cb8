"""Taking a step's tokens into a sequence, and the immutable record of what that changed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from pallasite.runtime.sampling.results import SampledToken
from pallasite.runtime.scheduling.plan import Chunk
from pallasite.runtime.scheduling.sequence import Sequence

OVERFLOW = "the model's logits are not finite: its activations overflowed, or its weights hold NaN; try dtype='float32'"


class SequenceUpdate(NamedTuple):
    """What one step did for one sequence."""

    sequence: Sequence
    time: float
    positions: range  # that the step computed
    scored_prompt_tokens: tuple[SampledToken, ...] = ()
    new_tokens: tuple[SampledToken, ...] = ()
    finish_reason: str | None = None  # "stop", "length" or "error"; stop strings are looked for later, in the text
    error: Exception | None = None
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    hidden_states: Mapping[int, Float32[np.ndarray, "positions width"]] | None = None  # by layer

    def failed(self, error: Exception) -> "SequenceUpdate":
        return self._replace(new_tokens=(), finish_reason="error", error=error)


def accept_tokens(chunk: Chunk, sampled: list[SampledToken], time: float) -> SequenceUpdate:
    """Append a chunk's tokens to its sequence, up to a stop, or up to the one that replaces a wrong draft."""
    sequence, drafts = chunk.sequence, chunk.draft_token_ids
    scored: list[SampledToken] = []
    if sequence.cached_scores:
        scored = [token for page in sequence.cached_scores for token in page.tokens]
        sequence.cached_scores = []
        if not all(token.is_finite for token in scored):
            return SequenceUpdate(sequence, time, chunk.positions).failed(FloatingPointError(OVERFLOW))
    new: list[SampledToken] = []
    finish_reason = None
    num_accepted = 0
    for position, token in zip(chunk.logits_positions, sampled, strict=True):
        if not token.is_finite:
            return SequenceUpdate(sequence, time, chunk.positions).failed(FloatingPointError(OVERFLOW))
        if position + 1 < sequence.num_prompt_tokens:
            scored.append(token)
            continue
        if sequence.params.max_tokens == 0:
            finish_reason = "length"
            break
        sequence.token_ids.append(token.id)
        new.append(token)
        finish_reason = _finish_reason(sequence)
        draft_was_right = num_accepted < len(drafts) and token.id == drafts[num_accepted]
        num_accepted += draft_was_right
        if finish_reason or not draft_was_right:
            break
    return SequenceUpdate(
        sequence,
        time,
        chunk.positions,
        scored_prompt_tokens=tuple(scored),
        new_tokens=tuple(new),
        finish_reason=finish_reason,
        num_draft_tokens=len(drafts),
        num_accepted_tokens=num_accepted,
    )


def _finish_reason(sequence: Sequence) -> str | None:
    if sequence.token_ids[-1] in sequence.stop_token_ids:
        return "stop"
    return "length" if len(sequence.token_ids) == sequence.max_length else None
