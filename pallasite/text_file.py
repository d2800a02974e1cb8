"""A text file's encoding, and its text as windows of tokens, for calibrating and evaluating."""

import codecs
import warnings
from pathlib import Path

import numpy as np
from jaxtyping import Int

from pallasite.model.errors import OptionError
from pallasite.runtime.text.tokenizer import Tokenizer

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
PIECE = 2**16  # characters that are tokenized at a time when a long text is sampled
MOST_PIECES = 64
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


def encoding_of(start: bytes) -> str:
    """What a file's first four bytes tell. Each of these codecs drops the byte-order mark."""
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8-sig")


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise OptionError(f"{path} cannot be read ({error.strerror}); name a text file") from None
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text (at byte {error.start:,}); save it as UTF-8") from None
    if "\0" in text:
        raise OptionError(f"{path} has NUL characters, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_corpus(path: Path) -> str:
    text = read_text(path)
    if path.suffix.lower() in RECORD_SUFFIXES:
        warnings.warn(
            f"{path} is read as plain text, with its field names, quotes and escapes; "
            "to use only its texts, save those in a .txt file",
            stacklevel=1,
        )
    return text


def first_windows(text: str, tokenizer: Tokenizer, length: int, count: int) -> Int[np.ndarray, "windows length"]:
    """Up to `count` windows, tokenizing little more of the text than they need."""
    size = PIECE
    while len(ids := tokenizer.encode(text[:size], add_special_tokens=False)) < 2 * length * count and size < len(text):
        size *= 2
    return _cut(ids, tokenizer, length)[:count]


def sampled_windows(text: str, tokenizer: Tokenizer, length: int, count: int) -> Int[np.ndarray, "windows length"]:
    """Up to `count` windows from all over the text, in a random order that is the same each time."""
    random, starts = np.random.default_rng(0), np.arange(0, len(text) + 1, PIECE)
    pieces: list[np.ndarray] = []
    for start in random.permutation(starts):
        pieces.append(_cut(tokenizer.encode(text[start : start + PIECE], add_special_tokens=False), tokenizer, length))
        if len(pieces) >= MOST_PIECES and sum(map(len, pieces)) >= count:
            break
    return random.permutation(np.concatenate(pieces))[:count]


def _cut(ids: list[int], tokenizer: Tokenizer, length: int) -> Int[np.ndarray, "windows length"]:
    """Each window begins with BOS if the tokenizer begins texts so: such models are lost without it."""
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    opening = marked[:1] if marked[:1] != plain[:1] else []
    step = length - len(opening)
    windows = [opening + ids[start : start + step] for start in range(0, len(ids) - step + 1, step)]
    return np.array(windows, np.int32).reshape(-1, length)
