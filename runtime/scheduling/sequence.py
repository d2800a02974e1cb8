"""A sequence: one of a request's `n` continuations, as the scheduler and the step see it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pallasite.runtime.cache.paged_sequence import PagedSequence
from pallasite.runtime.cache.scores import PageScores
from pallasite.runtime.config.sampling_params import SamplingParams

if TYPE_CHECKING:
    from pallasite.model.adapters.fitted import FittedAdapter

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class Sequence(PagedSequence):
    """A growing run of tokens. Its prefill, its decoding and its resumption differ only in their counters."""

    num_prompt_tokens: int
    max_length: int  # no token is sampled past it
    # The first position whose logits are still wanted: the last token's, or an earlier one to score the prompt.
    next_logits_position: int

    params: SamplingParams  # with every default filled in
    index: int = 0  # among its request's sequences; with the seed, it decides the random draws
    stop_token_ids: frozenset[int] = frozenset()  # the caller's and the model's
    scores_prompt: bool = False
    is_streamed: bool = False  # a caller waits for each of its tokens
    adapter: "FittedAdapter | None" = None
    attachments: dict["Attachment[Any]", Any] = field(default_factory=dict)

    slot: int | None = None  # its row in the tables on the device, while it runs
    adapter_slot: int | None = None  # where its adapter is on the device, while it runs
    draft_token_ids: list[int] = field(default_factory=list)  # guesses at its next tokens, for the next step to check
    finished: bool = False
    num_preemptions: int = 0
    num_cached_tokens: int | None = None  # found in the prefix cache when it first ran
    cached_scores: list[PageScores] = field(default_factory=list)  # of its first pages, until an update has them

    @property
    def num_tokens(self) -> int:
        """Counts a token that has been sampled on the device, but has not reached the host."""
        return max(len(self.token_ids), self.next_logits_position + 1)

    @property
    def awaits_token(self) -> bool:
        return self.next_logits_position >= len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        """Only its newest token, which it has generated, remains to be computed."""
        return self.num_prompt_tokens < self.num_tokens == self.num_computed_tokens + 1

    def fork(self, params: SamplingParams, token_ids: list[int]) -> "Sequence":
        """A new sequence with the same random draws, but no pages and no attachments.

        `token_ids` may differ from this one's only past its last full page that has been computed.
        """
        return Sequence(
            token_ids=list(token_ids),
            cache_salt=self.cache_salt,
            page_hashes=list(self.page_hashes),
            num_prompt_tokens=self.num_prompt_tokens,
            max_length=self.max_length,
            next_logits_position=len(token_ids) - 1,
            params=params,
            index=self.index,
            stop_token_ids=self.stop_token_ids,
            adapter=self.adapter,
        )


class Attachment(Generic[T]):
    """A typed key for what a feature keeps with a sequence, such as its place in a grammar."""

    def attach(self, sequence: Sequence, value: T) -> None:
        sequence.attachments[self] = value

    def of(self, sequence: Sequence) -> T | None:
        return sequence.attachments.get(self)
