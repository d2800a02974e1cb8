"""From the forms in which callers give a prompt to checked token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallasite.model.errors import ContextLengthError, RequestError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.text.prompt_limit import PromptLimit
from pallasite.runtime.text.replies.model_replies import ModelReplies, ReplyOptions
from pallasite.runtime.text.replies.syntax import ExpectedReply
from pallasite.runtime.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]

ENDING_TOKENS = 16  # enough to hold any marker that opens or closes reasoning


class TokenizedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def keeps_whole_prompt(params: Any) -> bool:
    """False if any of these settings, which are not checked yet, will truncate its prompt."""
    listed = params if isinstance(params, list | tuple) else [params]
    return all(getattr(each, "truncate_prompt_tokens", None) is None for each in listed)


class PromptReader:
    """`name` is what an error calls the prompt, such as "prompt 3"."""

    def __init__(self, tokenizer: Tokenizer, replies: ModelReplies, vocab_size: int, context_length: int) -> None:
        self.tokenizer = tokenizer
        self.replies = replies
        self.context_length = context_length
        self._vocab_size = vocab_size

    def encode(self, text: str, name: str, add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        return self.tokenizer.encode_prompt(text, add_special_tokens, PromptLimit(name, self.context_length, must_fit))

    def chat(
        self,
        messages: Any,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        must_fit: bool = True,
        reply: ReplyOptions | None = None,
    ) -> Prompt:
        """The prompt that the chat template makes of a conversation, with what is expected of the reply."""
        if not isinstance(variables, Mapping | None):
            message = f"chat_template_kwargs is {variables!r}, but must be a dict"
            raise RequestError(message, param="chat_template_kwargs")
        limit = PromptLimit("the conversation", self.context_length, must_fit)
        chat = self.replies.chat(messages, add_generation_prompt, variables or {}, reply or ReplyOptions(), limit)
        return {"prompt": chat.prompt.text, "prompt_token_ids": chat.prompt.token_ids, "expected_reply": chat.reply}

    def expected_reply(self, prompt: Prompt, token_ids: list[int], has_thinking_budget: bool) -> ExpectedReply | None:
        """None if the output is one plain text."""
        expected = prompt.get("expected_reply") if isinstance(prompt, Mapping) else None
        if isinstance(expected, ExpectedReply):
            return expected if expected.is_separated or has_thinking_budget else None
        return (
            self.replies.after_text(self.tokenizer.decode(token_ids[-ENDING_TOKENS:])) if has_thinking_budget else None
        )

    def filled(self, parts: Sequence[str], must_fit: bool = True) -> Prompt:
        """From a template's own texts, and between each two of them a user's."""
        limit = PromptLimit("the prompt", self.context_length, must_fit)
        return {"prompt": "".join(parts), "prompt_token_ids": self.tokenizer.encode_filled(parts, limit)}

    def text_or_chat(self, given: Any, must_fit: bool = True) -> Prompt:
        """For the calls that take one prompt, where a list can only be a conversation."""
        return self.chat(given, must_fit=must_fit) if isinstance(given, list | tuple) else given

    def read(self, prompt: Any, name: str, num_kept_tokens: int | None = None) -> TokenizedPrompt:
        text, token_ids = self.tokenized(prompt, name, must_fit=num_kept_tokens is None)
        token_ids = token_ids[-num_kept_tokens:] if num_kept_tokens else token_ids
        if not token_ids:
            raise RequestError(f"{name} has no tokens; give at least one", param="prompt")
        if len(token_ids) > self.context_length:
            message = f"{name} has {len(token_ids):,} tokens, but the context is {self.context_length:,}; shorten it"
            raise ContextLengthError(message, param="prompt")
        self.check_ids(token_ids, name, param="prompt")
        return TokenizedPrompt(text, list(map(int, token_ids)))

    def check_ids(self, token_ids: Iterable[Any], name: str, param: str) -> None:
        for token in token_ids:
            if not (type(token) is int or is_whole(token)) or not 0 <= token < self._vocab_size:
                message = f"{name} has the token id {token!r}, but ids run from 0 to {self._vocab_size - 1:,}"
                raise RequestError(message, param=param)

    def tokenized(self, prompt: Any, name: str, must_fit: bool) -> TokenizedPrompt:
        """The ids are not checked yet."""
        match prompt:
            case str(text):
                return TokenizedPrompt(text, self.encode(text, name, must_fit=must_fit))
            case {"prompt_token_ids": list() | tuple() as ids}:
                return TokenizedPrompt(prompt.get("prompt"), list(ids))
            case {"prompt_token_ids": ids} if getattr(ids, "ndim", 0) == 1:
                return TokenizedPrompt(prompt.get("prompt"), np.asarray(ids).tolist())
            case {"prompt": str(text)} if len(prompt) == 1:
                return TokenizedPrompt(text, self.encode(text, name, must_fit=must_fit))
        message = f"{name} is {reprlib.repr(prompt)}; give a string or {{'prompt_token_ids': [...]}}"
        raise RequestError(message, param="prompt")
