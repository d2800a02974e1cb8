"""A sequence's result as it grows: its text, its logprobs, and why it ended."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from pallasite.runtime.requests.outputs import CompletionOutput, Logprob
from pallasite.runtime.requests.stop_strings import StopMatch, StopStrings
from pallasite.runtime.sampling.results import SampledToken
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate
from pallasite.runtime.text.detokenizer import Detokenizer, skipped_spelling, token_text
from pallasite.runtime.text.replies.reader import ReplyReader
from pallasite.runtime.text.replies.syntax import ExpectedReply
from pallasite.runtime.text.tokenizer import Tokenizer


class Position(NamedTuple):
    """How much of each part of a completion there was."""

    tokens: int = 0
    characters: int = 0
    reasoning_characters: int = 0
    reasoning_tokens: int = 0
    tool_calls: int = 0


class Completion:
    """It no longer changes once it has finished, so any thread may read it then."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, reply: ExpectedReply | None = None) -> None:
        self.sequence = sequence
        self.reader = ReplyReader(reply) if reply else None  # with one, `text` is only the content
        self.token_ids: list[int] = []  # the generated ones
        self.text = ""
        self.logprobs: list[dict[int, Logprob]] = []
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]  # the first token has none
        self.finish_reason: str | None = None  # "stop", "length", "tool_calls", "abort" or "error"
        self.stop_reason: str | int | None = None
        self.error: Exception | None = None

        self.first_token_time = 0.0
        self.last_token_time = 0.0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0

        self._params = sequence.params
        self._tokenizer = tokenizer
        self._updates_with_states: list[SequenceUpdate] = []
        self._streamed = Position()

    def apply(self, update: SequenceUpdate) -> int:
        """Returns how many of the update's tokens were taken, since a stop string may end the text before the last."""
        if update.error:
            self.fail(update.error)
            return 0
        if update.hidden_states:
            self._updates_with_states.append(update)
        for token in update.scored_prompt_tokens:
            self.prompt_logprobs.append(self._described(token, self._params.prompt_logprobs or 0))
        if update.new_tokens or update.finish_reason:
            self.first_token_time = self.first_token_time or update.time
            self.last_token_time = update.time

        num_taken = 0
        for token in update.new_tokens:
            num_taken += 1
            self._add_token(token, update.finish_reason if num_taken == len(update.new_tokens) else None)
            if self.finish_reason:
                break
        self.finish_reason = self.finish_reason or update.finish_reason
        self.num_draft_tokens += update.num_draft_tokens
        self.num_accepted_tokens += min(update.num_accepted_tokens, num_taken)
        return num_taken

    def fail(self, error: Exception) -> None:
        self.finish_reason = "error"
        self.error = error

    def output(self) -> CompletionOutput:
        return self._output_from(Position())

    def next_piece(self) -> CompletionOutput:
        """What is new since the last piece. It never shows part of a stop string."""
        start = self._streamed
        piece = self._output_from(start)
        self._streamed = Position(
            tokens=len(self.token_ids),
            characters=start.characters + len(piece.text),
            reasoning_characters=start.reasoning_characters + len(piece.reasoning or ""),
            reasoning_tokens=start.reasoning_tokens + piece.num_reasoning_tokens,
            tool_calls=start.tool_calls + len(piece.tool_calls),
        )
        return piece

    def _add_token(self, token: SampledToken, finish_reason: str | None) -> None:
        self.token_ids.append(token.id)
        if self._params.logprobs is not None:
            self.logprobs.append(self._described(token, self._params.logprobs))

        is_stop_token = token.id in self.sequence.stop_token_ids
        if is_stop_token and token.id in (self._params.stop_token_ids or ()):
            self.stop_reason = token.id
        keeps_stop = self._params.include_stop_str_in_output
        has_text = self._params.detokenize and (keeps_stop or not is_stop_token)
        new_text = self._text_of(token.id) if has_text else ""
        if finish_reason and self._params.detokenize:
            new_text += self._last_text(was_cut_off=finish_reason == "length")
        self.text += new_text
        self.finish_reason = finish_reason

        match = self._find_stop_string(token.id, new_text) if self._params.stop else None
        if match and len(self.token_ids) > self._params.min_tokens:
            self.text = self.text[: match.start] + (match.stop if keeps_stop else "")
            self.finish_reason = "stop"
            self.stop_reason = match.stop
        if self.finish_reason == "stop" and self.reader and self.reader.tool_calls:
            self.finish_reason = "tool_calls"

    def _text_of(self, token_id: int) -> str:
        text = self._detokenizer.add(token_id)
        return self.reader.add(token_id, text) if self.reader else text

    def _last_text(self, was_cut_off: bool) -> str:
        text = self._detokenizer.flush()
        return self.reader.finish(text, was_cut_off) if self.reader else text

    def _find_stop_string(self, token_id: int, new_text: str) -> StopMatch | None:
        """Called for every token, also below `min_tokens`, because a stop string may begin there."""
        match = self._stop_strings.add_text(new_text)
        if new_text or not self._params.skip_special_tokens or token_id in self.sequence.stop_token_ids:
            return match
        if self.reader and self.reader.is_marker(token_id):
            return match
        spelling = skipped_spelling(self._tokenizer, token_id)
        return self._stop_strings.add_skipped_token(spelling) if spelling else None

    def _described(self, token: SampledToken, num_top: int) -> dict[int, Logprob]:
        entries = {token.id: Logprob(token.logprob, token.rank, token_text(self._tokenizer, token.id))}
        for rank, (top_id, logprob) in enumerate(token.top[: min(num_top, len(self._tokenizer))], 1):
            entries[top_id] = Logprob(logprob, rank, token_text(self._tokenizer, top_id))
        return entries

    def _output_from(self, start: Position) -> CompletionOutput:
        may_end_in_a_stop = self._params.stop and not self.finish_reason
        end = self._stop_strings.safe_length if may_end_in_a_stop else len(self.text)
        token_ids = self.token_ids[start.tokens :]
        logprobs = cumulative_logprob = None
        if self._params.logprobs is not None:
            logprobs = self.logprobs[start.tokens :]
            cumulative_logprob = sum(step[id].logprob for step, id in zip(logprobs, token_ids, strict=True))
        has_states = self._updates_with_states and self.finish_reason in ("stop", "length", "tool_calls")
        reader = self.reader
        return CompletionOutput(
            index=self.sequence.index,
            text=self.text[start.characters : end],
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            logprobs=logprobs,
            cumulative_logprob=cumulative_logprob,
            hidden_states=self._hidden_states() if has_states else None,
            reasoning=(reader.reasoning[start.reasoning_characters :] or None) if reader else None,
            tool_calls=reader.tool_calls[start.tool_calls :] if reader else [],
            num_reasoning_tokens=reader.num_reasoning_tokens - start.reasoning_tokens if reader else 0,
        )

    def _hidden_states(self) -> dict[int, Float32[np.ndarray, "tokens width"]]:
        """A position may have been computed again, after a wrong draft or a preemption; the latest counts."""
        length = self.sequence.num_prompt_tokens + max(len(self.token_ids) - 1, 0)  # the last token is never computed
        whole: dict[int, np.ndarray] = {}
        for update in self._updates_with_states:
            start, stop = update.positions.start, update.positions.stop
            for layer, states in (update.hidden_states or {}).items():
                if layer not in whole:
                    whole[layer] = np.zeros((length, states.shape[1]), np.float32)
                whole[layer][start:stop] = states[: max(length - start, 0)]
        return whole

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=self._params.skip_special_tokens)
        return Detokenizer(decode, self.sequence.token_ids[: self.sequence.num_prompt_tokens])

    @functools.cached_property
    def _stop_strings(self) -> StopStrings:
        return StopStrings(self._params.stop_strings)
