"""The answers of /tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pallasite.protocol import settings
from pallasite.protocol.bodies import DetokenizeBody, TokenizeBody
from pallasite.protocol.errors import ApiError

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine


def tokenize(engine: "Engine", body: Any, model_names: Sequence[str] | None) -> dict[str, Any]:
    checked = TokenizeBody.read(body)
    settings.model_name(checked.model, model_names)
    if checked.prompt is not None and checked.messages is None:
        tokens = engine.prompts.encode(checked.prompt, "the prompt", checked.add_special_tokens, must_fit=False)
    elif checked.prompt is None and checked.messages:
        prompt: Any = settings.chat_prompt(engine.prompts, checked.messages, checked, must_fit=False)
        tokens = prompt["prompt_token_ids"]
    else:
        raise ApiError("give either prompt or messages", param="prompt")
    return {"count": len(tokens), "max_model_len": engine.context_length, "tokens": tokens}


def detokenize(engine: "Engine", body: Any, model_names: Sequence[str] | None) -> dict[str, Any]:
    checked, size, most = DetokenizeBody.read(body), engine.model.config.vocab_size, engine.context_length
    settings.model_name(checked.model, model_names)
    if len(checked.tokens) > most:
        raise ApiError(f"tokens has {len(checked.tokens):,} ids, but the context is {most:,}; split it", param="tokens")
    for token in checked.tokens:
        if not 0 <= token < size:
            raise ApiError(f"tokens has the id {token}, but ids run from 0 to {size - 1:,}", param="tokens")
    return {"prompt": engine.tokenizer.decode(checked.tokens)}
