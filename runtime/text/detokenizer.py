"""Turning tokens into text as they arrive."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pallasite.runtime.text.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
PROMPT_CONTEXT = 8
MAX_CHARACTER_TOKENS = 4  # a character has at most four bytes
MAX_WINDOW = 24


class Detokenizer:
    """Decodes each token together with a few before it, which decide its spaces and complete its characters."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        starts = range(max(0, len(prompt) - PROMPT_CONTEXT), len(prompt))
        # Begin at a whole character: one stray byte would spoil a whole run of SentencePiece byte tokens.
        spans = ((at, at + size) for at in starts for size in range(1, 5))
        start = next((at for at, end in spans if not decode(prompt[at:end]).startswith(UNFINISHED)), starts[0])
        self._window = list(prompt[start:])
        self._recent = 0  # where the window will begin when it next slides
        # The prompt may end inside a character, which then belongs to the output.
        ends = range(len(self._window), max(0, len(self._window) - 4), -1)
        self._shown = max(len(decode(self._window[:end]).rstrip(UNFINISHED)) for end in ends)

    def add(self, token: int) -> str:
        """The whole characters that this token adds."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(UNFINISHED)
        new, self._shown = whole[self._shown :], max(self._shown, len(whole))
        if new and whole == text:
            self._window = self._window[self._recent :]
            self._recent, self._shown = len(self._window), len(self._decode(self._window))
        elif not new and not self._decode([token, token]):  # twice, because a space at the very start is stripped
            self._window.pop()  # a skipped special token has no effect on its neighbours
        elif len(self._window) > MAX_WINDOW:
            new += self._shorten_window(text)
        return new

    def flush(self) -> str:
        """What is left when no more tokens will come."""
        return self._decode(self._window)[self._shown :]

    def _shorten_window(self, text: str) -> str:
        """Slide a window whose text never ends in a whole character. Returns the broken ones that are now final."""
        last_cut = len(self._window) - MAX_CHARACTER_TOKENS
        cuts = range(last_cut - MAX_CHARACTER_TOKENS, last_cut)
        # A cut inside a character turns a whole run of SentencePiece byte tokens into one replacement for each byte.
        cut = min(cuts, key=lambda cut: len(self._decode(self._window[:cut])))
        final = text[self._shown : len(self._decode(self._window[:cut]))]
        unshown = len(text) - self._shown - len(final)
        self._window, self._recent = self._window[cut:], 0
        self._shown = max(0, len(self._decode(self._window)) - unshown)
        return final


def token_text(tokenizer: "Tokenizer", token: int) -> str:
    """How a token reads in the middle of a text. Decoded alone, it would lose SentencePiece's leading space."""
    alone = tokenizer.decode([token])
    return alone if UNFINISHED in alone else tokenizer.token_bytes(token).decode()


def skipped_spelling(tokenizer: "Tokenizer", token: int) -> str:
    """What `skip_special_tokens` leaves out of the text for this token: nothing, unless it is a special one."""
    is_skipped = not tokenizer.decode([token, token], skip_special_tokens=True)
    return tokenizer.decode([token]) if is_skipped else ""
