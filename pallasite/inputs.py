"""The forms of a prompt, by the names that `vllm.inputs` gives them. Each makes a plain dict."""

from typing import NotRequired, TypedDict

__all__ = ["TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the result
