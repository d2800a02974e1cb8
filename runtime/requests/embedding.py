"""Requests for embeddings: each reads a prompt, generates nothing, and pools its hidden states."""

import functools
import itertools
import reprlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float32

from pallasite.model.checkpoints.embedding_config import MODULES, EmbeddingConfig
from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError, ContextLengthError, RequestError
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.features.pooling import POOL, Pool, last_layer_probe
from pallasite.runtime.features.probes import PROBE
from pallasite.runtime.requests.admission import Admission
from pallasite.runtime.requests.outputs import EmbeddingOutput, EmbeddingRequestOutput
from pallasite.runtime.requests.prompts import Prompt, PromptReader
from pallasite.runtime.requests.request import Request
from pallasite.runtime.text.prompt_limit import PromptLimit

NOT_AN_EMBEDDING_MODEL = (
    f"this model has no {MODULES} to say how it embeds; choose an embedding model, or load this one with "
    "runner='pooling' (--runner pooling) to embed with its last token"
)


class EmbeddingAdmission:
    """A model whose embedding files cannot be used still generates, unless it was loaded `for_pooling`."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        model_config: ModelConfig,
        prompts: PromptReader,
        admission: Admission,
        for_pooling: bool,
    ) -> None:
        self._model_config = model_config
        self._prompts = prompts
        self._admission = admission
        self._config = EmbeddingConfig()
        self.refusal = None if for_pooling or MODULES in files else NOT_AN_EMBEDDING_MODEL
        try:
            self._config = EmbeddingConfig.read(files)
        except CheckpointError as error:
            if for_pooling:
                raise
            self.refusal = str(error)

    def make_request(self, prompt: Prompt, params: PoolingParams, max_length: int, name: str) -> Request:
        """`max_length` is the longest sequence that the KV cache holds."""
        self._check(params)
        config = self._config
        limit = min(max_length, config.max_length or max_length)
        text = prompt.get("prompt") if isinstance(prompt, Mapping) and len(prompt) == 1 else prompt
        if isinstance(text, str):
            opening = self._opening(params.prompt_name)
            token_ids = self._encode(opening, text, name, must_fit=params.truncate_prompt_tokens is None)
            token_ids = _truncated(token_ids, params, limit, self._num_closing_tokens)
            num_unpooled = self._num_unpooled_tokens(opening)
        else:
            if params.prompt_name is not None:
                raise RequestError(
                    f"{name} is token ids, which run as they are; leave out prompt_name", param="prompt_name"
                )
            token_ids = self._prompts.tokenized(prompt, name, must_fit=True).token_ids
            token_ids = _truncated(token_ids, params, limit, num_closing_tokens=0)
            num_unpooled = 0
        if len(token_ids) > limit:
            counts = f"{name} has {len(token_ids):,} tokens, but at most {limit:,} can be embedded"
            raise ContextLengthError(f"{counts}; shorten it, or set truncate_prompt_tokens to -1", param="prompt")

        only_reading = SamplingParams(max_tokens=0, temperature=0, seed=0)
        request = self._admission.make_request({"prompt_token_ids": token_ids}, only_reading, max_length, name, False)
        positions = range(num_unpooled, len(token_ids))
        if not positions:
            raise RequestError(f"{name} has no tokens after the model's own prompt; give some text", param="prompt")
        normalize = config.normalize if params.normalize is None else params.normalize
        self._attach(request, Pool(config.modes, positions, params.dimensions, normalize))
        return request

    def _check(self, params: PoolingParams) -> None:
        if self.refusal:
            raise RequestError(self.refusal, param="model")
        if not isinstance(params, PoolingParams):
            raise RequestError(f"an embedding's settings are a PoolingParams, not {reprlib.repr(params)}")
        size = len(self._config.modes) * self._model_config.width
        if (params.dimensions or 0) > size:
            message = f"dimensions is {params.dimensions:,}, but this model's embeddings have {size:,}; lower it"
            raise RequestError(message, param="dimensions")

    def _attach(self, request: Request, pool: Pool) -> None:
        sequence, probe = request.completions[0].sequence, last_layer_probe(self._model_config)
        POOL.attach(sequence, pool)
        PROBE.attach(sequence, probe)
        if pool.needs_every_position:  # the last token is always computed, so for that one the prefix cache may serve
            sequence.cache_salt += probe.cache_salt(request.id)

    def _opening(self, prompt_name: str | None) -> str:
        """The checkpoint's own prompt, which goes before the text."""
        name = self._config.default_prompt_name if prompt_name is None else prompt_name
        if name is not None and name not in self._config.prompts:
            known = f"use one of {', '.join(self._config.prompts)}" if self._config.prompts else "leave it out"
            raise RequestError(f"this model has no prompt named {reprlib.repr(name)}; {known}", param="prompt_name")
        return "" if name is None else self._config.prompts[name]

    def _encode(self, opening: str, text: str, name: str = "the prompt", must_fit: bool = False) -> list[int]:
        if self._config.lower_case:
            opening, text = opening.lower(), text.lower()
        if not self._config.as_chat:
            return self._prompts.encode(opening + text, name, must_fit=must_fit)
        messages = [{"role": "system", "content": opening}] * bool(opening) + [{"role": "user", "content": text}]
        limit = PromptLimit(name, self._prompts.context_length, must_fit)
        return self._prompts.tokenizer.encode_chat(messages, self._config.add_generation_prompt, {}, limit).token_ids

    def _num_unpooled_tokens(self, opening: str) -> int:
        if self._config.pools_prompt or self._config.as_chat or not opening:
            return 0
        return len(self._encode(opening, "")) - self._num_closing_tokens

    @functools.cached_property
    def _num_closing_tokens(self) -> int:
        """That the tokenizer or the template puts after any text. A model pools the last, so truncation keeps them."""
        from_the_end = zip(self._encode("", "a")[::-1], self._encode("", "b")[::-1], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], from_the_end)))


def embedding_of(request: Request) -> Float32[np.ndarray, "dimensions"]:
    request.raise_if_failed()
    pool = POOL.of(request.completions[0].sequence)
    assert pool is not None, "the request was not made for an embedding"
    return pool.embedding()


def embedding_output(request: Request) -> EmbeddingRequestOutput:
    output = EmbeddingOutput(embedding_of(request).tolist())
    return EmbeddingRequestOutput(request.id, output, request.prompt_token_ids, request.num_cached_tokens)


def _truncated(token_ids: list[int], params: PoolingParams, limit: int, num_closing_tokens: int) -> list[int]:
    asked = params.truncate_prompt_tokens
    if asked is None:
        return token_ids
    length = limit if asked == -1 else min(asked, limit)
    if len(token_ids) <= length:
        return token_ids
    if length <= num_closing_tokens:
        message = (
            f"truncate_prompt_tokens is {length}, which leaves no room before the model's closing tokens; raise it"
        )
        raise RequestError(message, param="truncate_prompt_tokens")
    return token_ids[: length - num_closing_tokens] + token_ids[len(token_ids) - num_closing_tokens :]
