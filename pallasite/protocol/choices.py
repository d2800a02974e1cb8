"""Writing one choice of a response, whole or piece by piece."""

import dataclasses
from typing import Any

from pallasite.protocol import logprobs
from pallasite.runtime.requests.outputs import CompletionOutput
from pallasite.runtime.requests.request import Request


class Choice:
    """It remembers what it has written, so each response needs its own."""

    def __init__(self, index: int, request: Request, echo: bool, streamed: bool) -> None:
        self._index, self._request, self._echo, self._streamed = index, request, echo, streamed
        self._params, self._tokenizer = request.params, request.tokenizer
        self._begun, self._offset = False, 0

    def write(self, piece: CompletionOutput) -> dict[str, Any]:
        content, self._begun = self._content(piece), True
        return {"index": self._index, **content, "finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}

    def _content(self, piece: CompletionOutput) -> dict[str, Any]:
        raise NotImplementedError


class ChatChoice(Choice):
    def _content(self, piece: CompletionOutput) -> dict[str, Any]:
        # Load generators take the first chunk for the first token, so the role never goes ahead by itself.
        message = self._message(piece) if self._begun else {"role": "assistant", **self._message(piece)}
        scores = None
        if piece.logprobs is not None:
            scores = logprobs.for_chat(self._tokenizer, piece.token_ids, piece.logprobs, self._params.logprobs or 0)
        return {"delta" if self._streamed else "message": message, "logprobs": scores}

    def _message(self, piece: CompletionOutput) -> dict[str, Any]:
        return {"content": piece.text}


class ReplyChoice(ChatChoice):
    """A chat's choice whose reasoning and tool calls are apart from its content."""

    def __init__(self, index: int, request: Request, streamed: bool, shows_reasoning: bool) -> None:
        super().__init__(index, request, echo=False, streamed=streamed)
        self._shows_reasoning = shows_reasoning
        self._num_calls = 0

    def _message(self, piece: CompletionOutput) -> dict[str, Any]:
        calls = [dataclasses.asdict(call) for call in piece.tool_calls]
        if self._streamed:
            calls = [{"index": index, **call} for index, call in enumerate(calls, self._num_calls)]
        self._num_calls += len(calls)

        # A reply that has only calls has a null content, so its pieces must not add up to an empty one.
        has_content = piece.text or (piece.finish_reason and not self._num_calls)
        message: dict[str, Any] = {"content": piece.text if has_content else None}
        if self._shows_reasoning and (piece.reasoning or not self._streamed):
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        return message | {"tool_calls": calls} if calls else message


class TextChoice(Choice):
    def _content(self, piece: CompletionOutput) -> dict[str, Any]:
        request, tokenizer, echoed = self._request, self._tokenizer, self._echo and not self._begun
        prompt = self._prompt_text() if echoed else ""
        if piece.logprobs is None:
            return {"text": prompt + piece.text, "logprobs": None}
        token_ids, steps = (request.prompt_token_ids, request.prompt_logprobs or []) if echoed else ([], [])
        offsets = logprobs.prompt_offsets(tokenizer, token_ids, prompt)
        self._offset += len(prompt)
        for token in piece.token_ids:
            offsets.append(self._offset)
            if tokenizer.decode([token, token], self._params.skip_special_tokens):  # twice, as a lone space may vanish
                self._offset += logprobs.characters_begun(tokenizer.token_bytes(token))
        scores = logprobs.for_completion(tokenizer, token_ids + piece.token_ids, [*steps, *piece.logprobs], offsets)
        return {"text": prompt + piece.text, "logprobs": scores}

    def _prompt_text(self) -> str:
        if self._request.prompt is not None:
            return self._request.prompt
        return self._tokenizer.decode(self._request.prompt_token_ids, self._params.skip_special_tokens)
