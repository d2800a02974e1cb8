"""Logprobs in the two shapes that OpenAI gives them."""

from collections.abc import Sequence
from typing import Any

from pallasite.runtime.requests.outputs import Logprob
from pallasite.runtime.text.tokenizer import Tokenizer

LOWEST = -9999.0  # JSON has no infinity

Step = dict[int, Logprob]


def for_chat(tokenizer: Tokenizer, token_ids: Sequence[int], steps: Sequence[Step], count: int) -> dict[str, Any]:
    def entry(token: int, step: Step) -> dict[str, Any]:
        spelled = tokenizer.token_bytes(token)
        return {"token": _name(spelled), "logprob": max(step[token].logprob, LOWEST), "bytes": list(spelled)}

    def likeliest(step: Step) -> list[dict[str, Any]]:
        return [entry(token, step) for token in sorted(step, key=lambda token: step[token].rank)[:count]]

    pairs = zip(token_ids, steps, strict=True)
    return {"content": [entry(token, step) | {"top_logprobs": likeliest(step)} for token, step in pairs]}


def for_completion(
    tokenizer: Tokenizer, token_ids: Sequence[int], steps: Sequence[Step | None], offsets: list[int]
) -> dict[str, Any]:
    def by_name(step: Step) -> dict[str, float]:
        named: dict[str, float] = {}
        for token in sorted(step, key=lambda token: step[token].rank):  # of two tokens spelled alike, the likelier
            named.setdefault(_name(tokenizer.token_bytes(token)), max(step[token].logprob, LOWEST))
        return named

    pairs = zip(token_ids, steps, strict=True)
    return {
        "tokens": [_name(tokenizer.token_bytes(token)) for token in token_ids],
        "token_logprobs": [step and max(step[token].logprob, LOWEST) for token, step in pairs],
        "top_logprobs": [step and by_name(step) for step in steps],
        "text_offset": offsets,
    }


def prompt_offsets(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> list[int]:
    """Where each token begins in the text, which lacks what the tokenizer added: a BOS, or a first space."""
    data, position, offset, offsets = text.encode(), 0, 0, []
    for spelled in map(tokenizer.token_bytes, token_ids):
        offsets.append(offset)
        found = next((form for form in (spelled, spelled.removeprefix(b" ")) if data.startswith(form, position)), b"")
        position, offset = position + len(found), offset + characters_begun(found)
    return offsets


def characters_begun(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _name(spelled: bytes) -> str:
    try:
        return spelled.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
