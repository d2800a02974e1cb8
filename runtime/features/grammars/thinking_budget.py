"""Ending a model's thinking after some tokens, by a mask that allows only the closing marker."""

from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from pallasite.model.errors import RequestError
from pallasite.runtime.features.grammars.masks import Constraint
from pallasite.runtime.text.replies.formats import ReasoningFormat
from pallasite.runtime.text.replies.syntax import ExpectedReply, Start
from pallasite.runtime.text.tokenizer import Tokenizer

WORD_BITS = 32


class Progress(NamedTuple):
    phase: Start
    ending: str = ""  # as much of the marked text as may yet turn out to be part of a marker
    num_thinking_tokens: int = 0
    num_forced_tokens: int = 0  # of the closing


class ThinkingBudget:
    """One request's rule. It holds no progress, so that drafts can be looked through."""

    def __init__(
        self, max_tokens: int, thinking: ReasoningFormat, expected: ExpectedReply, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self.start = Progress(expected.start)
        self.open_mask = np.full(-(-vocab_size // WORD_BITS), 2**WORD_BITS - 1, np.uint32)
        self._max_tokens = max_tokens
        self._thinking = thinking
        self._markers = expected.syntax.markers
        self._tokenizer = tokenizer
        closing = (
            thinking.closing + thinking.next_message + ("" if expected.tool_use.tools else thinking.answer_opening)
        )
        self._closing_ids = self._markers.encode(closing, lambda text: tokenizer.encode(text, add_special_tokens=False))

    def forced_token(self, progress: Progress) -> int | None:
        is_spent = progress.phase is Start.THINKING and progress.num_thinking_tokens >= self._max_tokens
        return self._closing_ids[progress.num_forced_tokens] if is_spent else None

    def after(self, progress: Progress, token: int) -> Progress:
        if progress.phase is Start.ANSWERING:
            return progress
        closed = Progress(Start.FREE, num_thinking_tokens=progress.num_thinking_tokens)  # it may think again
        if token == self.forced_token(progress):
            num_forced = progress.num_forced_tokens + 1
            return closed if num_forced == len(self._closing_ids) else progress._replace(num_forced_tokens=num_forced)

        text = progress.ending + self._markers.token_text(
            token, self._tokenizer.token_bytes(token).decode(errors="replace")
        )
        opening, closing = self._thinking.opening, self._thinking.closing
        if progress.phase is Start.THINKING:
            if closing in text:
                return closed
            return Progress(Start.THINKING, text[-len(closing) :], progress.num_thinking_tokens + 1)
        text = text.lstrip().removeprefix(self._thinking.next_message)
        if text.startswith(opening):
            return progress._replace(phase=Start.THINKING, ending="")
        may_open = opening.startswith(text) or self._thinking.next_message.startswith(text)
        return progress._replace(ending=text) if may_open else Progress(Start.ANSWERING)


class BudgetedConstraint:
    """One sequence's place in a budget, and in the reply's grammar if it has one."""

    def __init__(self, budget: ThinkingBudget, grammar: Constraint | None) -> None:
        self._budget = budget
        self._grammar = grammar
        self._progress = budget.start

    @property
    def error(self) -> RequestError | None:
        return self._grammar.error if self._grammar else None

    def advance(self, token: int) -> None:
        self._progress = self._budget.after(self._progress, token)
        if self._grammar:
            self._grammar.advance(token)

    def allowed_prefix(self, tokens: list[int]) -> list[int]:
        allowed = self._grammar.allowed_prefix(tokens) if self._grammar else tokens
        for count, (token, forced) in enumerate(zip(allowed, self._forced_tokens(allowed), strict=False)):
            if forced not in (None, token):
                return allowed[:count]
        return allowed

    def masks(self, drafts: list[int]) -> list[UInt32[np.ndarray, "words"]]:
        masks = self._grammar.masks(drafts) if self._grammar else [self._budget.open_mask] * (len(drafts) + 1)
        return [_narrowed(mask, forced) for mask, forced in zip(masks, self._forced_tokens(drafts), strict=True)]

    def _forced_tokens(self, drafts: list[int]) -> list[int | None]:
        """For the next token, and after each draft token."""
        places = [self._progress]
        for token in drafts:
            places.append(self._budget.after(places[-1], token))
        return [self._budget.forced_token(place) for place in places]


def _narrowed(mask: UInt32[np.ndarray, "words"], token: int | None) -> UInt32[np.ndarray, "words"]:
    """In the middle of a character a grammar allows no marker, and the thinking then ends a token later."""
    if token is None:
        return mask
    word, bit = divmod(token, WORD_BITS)
    narrowed = np.zeros_like(mask)
    narrowed[word] = mask[word] & np.uint32(1 << bit)
    return narrowed if narrowed[word] else mask
