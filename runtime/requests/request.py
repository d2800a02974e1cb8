"""A request: one prompt, and a completion for each of its `n` sequences."""

import time
from dataclasses import dataclass, field

from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.outputs import Logprob, RequestMetrics, RequestOutput
from pallasite.runtime.text.tokenizer import Tokenizer


@dataclass(eq=False)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # with every default filled in
    tokenizer: Tokenizer
    completions: list[Completion]
    arrival_time: float = field(default_factory=time.perf_counter)

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    @property
    def num_generated_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)

    @property
    def separates_reasoning(self) -> bool:
        return self.completions[0].reader is not None

    @property
    def num_cached_tokens(self) -> int:
        return self.completions[0].sequence.num_cached_tokens or 0

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """Only the first sequence scores the prompt."""
        return None if self.params.prompt_logprobs is None else self.completions[0].prompt_logprobs

    @property
    def error(self) -> Exception | None:
        return next((completion.error for completion in self.completions if completion.error), None)

    def raise_if_failed(self) -> None:
        if error := self.error:
            raise error

    def output(self) -> RequestOutput:
        self.raise_if_failed()
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=[completion.output() for completion in self.completions],
            metrics=self._metrics(),
            prompt_logprobs=self.prompt_logprobs,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _metrics(self) -> RequestMetrics:
        completions = self.completions
        num_gaps = sum(max(len(each.token_ids) - 1, 0) for each in completions)
        decoding_time = sum(each.last_token_time - each.first_token_time for each in completions)
        return RequestMetrics(
            time_to_first_token=min(each.first_token_time for each in completions) - self.arrival_time,
            time_per_output_token=decoding_time / num_gaps if num_gaps else None,
            latency=max(each.last_token_time for each in completions) - self.arrival_time,
            num_preemptions=sum(each.sequence.num_preemptions for each in completions),
            num_draft_tokens=sum(each.num_draft_tokens for each in completions),
            num_accepted_tokens=sum(each.num_accepted_tokens for each in completions),
        )
