"""What callers get back."""

import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pallasite.runtime.text.replies.tools import ToolCall

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float32

_brief = reprlib.Repr()
_brief.maxstring = 100


@dataclass(frozen=True)
class Logprob:
    """Taken from the model's own distribution: before bias, penalties, temperature and filters."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None in a streamed piece that is not the last
    stop_reason: str | int | None = None  # the stop string or stop token id, unless an end token stopped it
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    hidden_states: "dict[int, Float32[np.ndarray, 'tokens width']] | None" = field(
        default=None, repr=False, compare=False
    )
    reasoning: str | None = None  # only if it is separated from the text
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0

    def finished(self) -> bool:
        """A method, as in vLLM."""
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestMetrics:
    """Times are in seconds, from the request's arrival."""

    time_to_first_token: float
    time_per_output_token: float | None  # after the first; None if there was no second
    latency: float
    num_preemptions: int
    num_draft_tokens: int = 0  # guessed by speculative decoding
    num_accepted_tokens: int = 0

    @property
    def acceptance_rate(self) -> float | None:
        return self.num_accepted_tokens / self.num_draft_tokens if self.num_draft_tokens else None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    num_cached_tokens: int

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)

    def __repr__(self) -> str:
        """For reading in a terminal or a notebook, so the lists of ids and logprobs are only counted."""
        prompt = "" if self.prompt is None else f"{_brief.repr(self.prompt)}, "
        answers = (f"\n  {each.text!r} ({len(each.token_ids)} tokens, {each.finish_reason})" for each in self.outputs)
        return f"<RequestOutput for {prompt}{len(self.prompt_token_ids)} tokens:{''.join(answers)}>"


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput  # one, despite the name, as in vLLM
    prompt_token_ids: list[int] = field(repr=False)
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class BeamSearchSequence:
    tokens: list[int]  # the prompt's too, as in vLLM
    text: str
    cum_logprob: float  # of the generated tokens
    finish_reason: str


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
