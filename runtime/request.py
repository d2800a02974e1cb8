"""A request on its way through the engine: its samples, their text, and when they stop."""

import functools
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pallasite.runtime.detokenizer import Detokenizer, skipped_spelling, token_text
from pallasite.runtime.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from pallasite.runtime.probes import Probe
from pallasite.runtime.requests.stop_strings import StopMatch, StopStrings
from pallasite.runtime.sampler import Sampled
from pallasite.runtime.sampling_params import SamplingParams
from pallasite.runtime.sequence import Sequence
from pallasite.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pallasite.runtime.grammar import Grammar

OVERFLOW = "the model's logits are not finite: its activations overflowed, or its weights hold NaN; try dtype='float32'"
BAD_PROCESSOR = "logits_processor returned NaN or infinity, or banned every token, or the model overflowed; check it"


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    """One of a request's `n` continuations. It does not point back to the request, so both are freed at once."""

    index: int
    prompt_length: int
    params: SamplingParams  # with every default filled in
    stop_token_ids: frozenset[int]  # the caller's and the model's
    tokenizer: Tokenizer
    grammar: "Grammar | None" = None
    probe: Probe | None = None
    text: str = ""
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] = field(default_factory=lambda: [None])
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: str | int | None = None
    error: Exception | None = None
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=self.params.skip_special_tokens)
        return Detokenizer(decode, self.token_ids[: self.prompt_length])

    @functools.cached_property
    def _stop_strings(self) -> StopStrings:
        return StopStrings(self.params.stop_strings)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    def branch(self, params: SamplingParams) -> "Sample":
        """A new sample with the same tokens and the same randomness, and none of this one's progress."""
        shared = ("index", "prompt_length", "final_length", "stop_token_ids", "tokenizer", "cache_salt")
        own = {"token_ids": list(self.token_ids), "digests": list(self.digests), "next_output": len(self.token_ids) - 1}
        return Sample(params=params, **own, **{name: getattr(self, name) for name in shared})  # type: ignore[arg-type]

    def accept_rows(self, positions: range, rows: list[Sampled], drafts: list[int], now: float) -> int:
        """Take a step's results up to the first that follows a wrong draft token. Returns how many were right."""
        for index, (position, row) in enumerate(zip(positions, rows, strict=True)):
            self.accept(position, row, now)
            wrong = index < len(drafts) and row.token != drafts[index]
            if wrong or self.finish_reason:
                return min(index + (not wrong), len(drafts))
        return len(drafts)

    def accept(self, position: int, sampled: Sampled, now: float) -> None:
        """Take the result for the token after `position`: a prompt token's score, or a new token."""
        if not sampled.finite:
            self.fail(FloatingPointError(BAD_PROCESSOR if self.params.logits_processor else OVERFLOW))
        elif self.grammar and self.grammar.error:
            self.fail(self.grammar.error)
        elif position + 1 < self.prompt_length:
            self.prompt_logprobs.append(self._logprobs(sampled, self.params.prompt_logprobs or 0))
        else:
            self.first_token_time, self.last_token_time = self.first_token_time or now, now
            if self.params.max_tokens == 0:
                self.finish_reason = "length"
            else:
                self._append(sampled)

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    def output(self, text_from: int = 0, tokens_from: int = 0) -> CompletionOutput:
        """What has been generated, or what is new since an earlier look. It never shows part of a stop string."""
        end = self._stop_strings.safe_length if self.params.stop and not self.finish_reason else len(self.text)
        token_ids = self.token_ids[self.prompt_length + tokens_from :]
        logprobs, total = None, None
        if self.params.logprobs is not None:
            logprobs = self.logprobs[tokens_from:]
            total = sum(step[token].logprob for step, token in zip(logprobs, token_ids, strict=True))
        text = self.text[text_from:end]
        states = None
        if self.probe and self.probe.depths and self.finish_reason in ("stop", "length"):
            states = self.probe.hidden_states(max(len(self.token_ids) - 1, self.prompt_length))
        ending = self.finish_reason, self.stop_reason
        return CompletionOutput(self.index, text, token_ids, *ending, logprobs, total, states)

    def _append(self, sampled: Sampled) -> None:
        token, new_from = sampled.token, len(self.text)
        self.token_ids.append(token)
        if self.grammar:
            self.grammar.advance(token)
        if self.params.logprobs is not None:
            self.logprobs.append(self._logprobs(sampled, self.params.logprobs))
        if token in self.stop_token_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (self.params.stop_token_ids or ()) else None
        else:
            self.text += self._detokenizer.add(token)
            self.finish_reason = "length" if len(self.token_ids) == self.final_length else None
        if self.finish_reason:
            self.text += self._detokenizer.flush()
        match = self._find_stop(token, self.text[new_from:]) if self.params.stop else None
        if match and self.generated > self.params.min_tokens:
            self.text, self.finish_reason, self.stop_reason = self.text[: match.start], "stop", match.stop

    def _find_stop(self, token: int, new_text: str) -> StopMatch | None:
        """Called for every token, also below `min_tokens`, because a stop string may begin there."""
        match = self._stop_strings.add_text(new_text)
        if new_text or not self.params.skip_special_tokens or token in self.stop_token_ids:
            return match
        spelling = skipped_spelling(self.tokenizer, token)
        return self._stop_strings.add_skipped_token(spelling) if spelling else None

    def _logprobs(self, sampled: Sampled, count: int) -> dict[int, Logprob]:
        ranked = {sampled.token: (sampled.logprob, sampled.rank)}
        ranked |= {token: (value, rank) for rank, (token, value) in enumerate(sampled.top[:count], 1)}
        return {token: Logprob(*entry, token_text(self.tokenizer, token)) for token, entry in ranked.items()}


@dataclass(eq=False)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    samples: list[Sample]
    arrival_time: float = field(default_factory=time.perf_counter)

    @property
    def finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)

    def raise_if_failed(self) -> None:
        for sample in self.samples:
            if sample.error:
                raise sample.error

    def output(self) -> RequestOutput:
        self.raise_if_failed()
        samples, first = self.samples, self.samples[0]
        gaps = sum(max(sample.generated - 1, 0) for sample in samples)
        metrics = RequestMetrics(
            time_to_first_token=min(sample.first_token_time for sample in samples) - self.arrival_time,
            time_per_output_token=sum(s.last_token_time - s.first_token_time for s in samples) / gaps if gaps else None,
            latency=max(sample.last_token_time for sample in samples) - self.arrival_time,
            num_preemptions=sum(sample.preemptions for sample in samples),
            num_draft_tokens=sum(sample.draft_tokens for sample in samples),
            num_accepted_tokens=sum(sample.accepted_tokens for sample in samples),
        )
        scores = None if first.params.prompt_logprobs is None else first.prompt_logprobs
        outputs = [sample.output() for sample in samples]
        return RequestOutput(
            self.id, self.prompt, self.prompt_token_ids, outputs, metrics, scores, first.cached_tokens or 0
        )


class Reader:
    """Hands out each part of a request's output once."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._shown = dict.fromkeys(request.samples, (0, 0))  # characters and tokens

    @property
    def done(self) -> bool:
        return not self._shown

    def read(self) -> list[CompletionOutput]:
        self._request.raise_if_failed()
        pieces = []
        for sample, (characters, tokens) in list(self._shown.items()):
            if sample.generated > tokens or sample.finish_reason:
                pieces.append(piece := sample.output(characters, tokens))
                self._shown[sample] = characters + len(piece.text), sample.generated
            if sample.finish_reason:
                del self._shown[sample]
        return pieces
