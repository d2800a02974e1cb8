"""Refusing a text that is far too long before tokenizing it whole, which takes about 160 bytes a character."""

from collections.abc import Callable
from dataclasses import dataclass

from pallasite.model.errors import ContextLengthError

MAX_CHARACTERS_A_TOKEN = 128
PIECE_CHARACTERS = 65_536
MAX_TOKENS_A_CUT_ADDS = 64  # a cut can break one long token into many short ones


@dataclass(frozen=True)
class PromptLimit:
    name: str  # of the text, in an error
    context_length: int
    must_fit: bool = True  # False where tokens are only counted, and may be more than the context

    def check_characters(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS_A_TOKEN * self.context_length:
            raise ContextLengthError(
                f"{self.name} has {len(text):,} characters, but the context is {self.context_length:,} tokens; "
                "shorten it",
                param="prompt",
            )

    def check_tokens(self, text: str, encode: Callable[[str], list[int]]) -> None:
        """Counts piece by piece, and refuses once the text cannot fit. A near miss is left to the exact count."""
        if not self.must_fit or len(text) <= PIECE_CHARACTERS:
            return
        fewest_tokens = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            fewest_tokens += len(encode(text[start : start + PIECE_CHARACTERS])) - MAX_TOKENS_A_CUT_ADDS
            if fewest_tokens > self.context_length:
                raise ContextLengthError(
                    f"{self.name} has at least {fewest_tokens:,} tokens in its {len(text):,} characters, "
                    f"but the context is {self.context_length:,}; shorten it",
                    param="prompt",
                )
