"""Checking what callers send, and turning it into requests. Nothing that passes here can harm another request."""

import functools
import itertools
import random
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError, RequestError
from pallasite.model.settings import read_json
from pallasite.runtime.declared import is_whole
from pallasite.runtime.options import EngineOptions
from pallasite.runtime.probes import Probe, check_processor
from pallasite.runtime.request import Request, Sample
from pallasite.runtime.sampling_params import MAX_STOPS, NEUTRAL, SamplingParams
from pallasite.runtime.text.prompt_limit import PromptLimit
from pallasite.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pallasite.runtime.grammar import GrammarCompiler

Prompt = str | Mapping[str, Any]


class Admission:
    def __init__(self, folder: Path, model: ModelConfig, context_length: int, options: EngineOptions) -> None:
        self._model, self._one_host, vocab_size = model, options.num_processes == 1, model.vocab_size
        self.tokenizer = Tokenizer(folder, options.allow_control_tokens)
        self._vocab_size, self._context_length = vocab_size, context_length
        self._prefix_caching = options.enable_prefix_caching
        self._seeds, self._ids = random.Random(options.seed), itertools.count()
        generation = read_json(folder / "generation_config.json")
        self._defaults: dict[str, Any] = {
            k: NEUTRAL[k] if generation.get(k) is None else generation[k] for k in NEUTRAL
        }
        config = read_json(folder / "config.json")
        places = (generation, config, config.get("text_config") or {})
        end_tokens = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), None)
        end_tokens = [*(end_tokens if isinstance(end_tokens, list) else [end_tokens]), self.tokenizer.eos_token_id]
        self._end_tokens = frozenset([t for t in end_tokens if is_whole(t) and 0 <= t < vocab_size][:MAX_STOPS])
        try:
            SamplingParams(**self._defaults)
        except RequestError as error:
            raise CheckpointError(f"{folder / 'generation_config.json'}: {error}") from None

    def request(self, prompt: Prompt, params: SamplingParams, pool_tokens: int, name: str = "the prompt") -> Request:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling settings are a SamplingParams, not {reprlib.repr(params)}")
        params = params.snapshot()
        text, token_ids = self._read(prompt, name)
        room = self._room(len(token_ids), params, pool_tokens, name)
        self._check_ids(params.stop_token_ids or (), "stop_token_ids", param="stop_token_ids")
        self._check_ids(params.logit_bias or (), "logit_bias", param="logit_bias")
        filled = {key: value for key, value in self._defaults.items() if getattr(params, key) is None}
        filled["seed"] = params.seed if params.has_seed else self._seeds.getrandbits(63)
        params = replace(params, max_tokens=room, **filled)
        stops = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self._end_tokens)
        grammar = params.structured_outputs and self._grammars.compile(params.structured_outputs)
        if params.logits_processor is not None:
            if not self._one_host:
                raise RequestError(
                    "a logits_processor cannot be sent to other hosts; use logit_bias, or one host",
                    param="logits_processor",
                )
            check_processor(params.logits_processor, self._vocab_size, pool_tokens)
        id, probe = str(next(self._ids)), Probe.of(params, self._model)
        # With no prefix caching, a salt of their own still lets a request's samples share their prompt.
        salt = b"" if self._prefix_caching else id.encode()
        samples = [
            Sample(
                token_ids=list(token_ids),
                final_length=len(token_ids) + max(room, 1),
                cache_salt=salt + probe.cache_salt(f"{id} {index}") if probe else salt,
                next_output=0 if index == 0 and params.prompt_logprobs is not None else len(token_ids) - 1,
                index=index,
                prompt_length=len(token_ids),
                params=params,
                stop_token_ids=stops,
                tokenizer=self.tokenizer,
                grammar=grammar.copy() if grammar else None,
                probe=probe and replace(probe),
            )
            for index in range(params.n)
        ]
        return Request(id, text, token_ids, samples)

    def encode(self, text: str, name: str, add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        return self.tokenizer.encode_prompt(text, add_special_tokens, PromptLimit(name, self._context_length, must_fit))

    def conversation(
        self,
        messages: Any,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        must_fit: bool = True,
    ) -> Prompt:
        """The prompt that the chat template makes of a conversation."""
        if not isinstance(variables, Mapping | None):
            raise RequestError(
                f"chat_template_kwargs is {variables!r}, but must be a dict", param="chat_template_kwargs"
            )
        limit = PromptLimit("the conversation", self._context_length, must_fit)
        chat = self.tokenizer.encode_chat(messages, add_generation_prompt, variables or {}, limit)
        return {"prompt": chat.text, "prompt_token_ids": chat.token_ids}

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from pallasite.runtime.grammar import GrammarCompiler  # most programs never need llguidance

        return GrammarCompiler(self.tokenizer, self._vocab_size, self._end_tokens)

    def _read(self, prompt: Any, name: str) -> tuple[str | None, list[int]]:
        match prompt:
            case {"prompt_token_ids": ids} if isinstance(ids, list | tuple) or getattr(ids, "ndim", 0) == 1:
                text, token_ids = (
                    prompt.get("prompt"),
                    ids if isinstance(ids, list | tuple) else np.asarray(ids).tolist(),
                )
            case str(text) | {"prompt": str(text)} if isinstance(prompt, str) or len(prompt) == 1:
                token_ids = self.encode(text, name)
            case _:
                raise RequestError(
                    f"{name} is {reprlib.repr(prompt)}; give a string or {{'prompt_token_ids': [...]}}", param="prompt"
                )
        if not token_ids:
            raise RequestError(f"{name} has no tokens; give at least one", param="prompt")
        if len(token_ids) > self._context_length:
            raise RequestError(
                f"{name} has {len(token_ids):,} tokens, but the context is {self._context_length:,}; shorten it",
                param="prompt",
            )
        self._check_ids(token_ids, name, param="prompt")
        return text, list(map(int, token_ids))

    def _room(self, length: int, params: SamplingParams, pool_tokens: int, name: str) -> int:
        """How many tokens to generate at most."""
        asked = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        counts = f"{name} has {length:,} tokens and asks for {asked:,} more"
        at_fault = "prompt" if params.max_tokens is None else "max_tokens"
        if length + asked > self._context_length:
            raise RequestError(
                f"{counts}, but the context is {self._context_length:,}; shorten it or lower max_tokens", param=at_fault
            )
        if length + asked > pool_tokens:
            raise RequestError(
                f"{counts}, but the KV cache holds {pool_tokens:,}; raise kv_cache_memory_bytes", param=at_fault
            )
        return min(self._context_length, pool_tokens) - length if params.max_tokens is None else asked

    def _check_ids(self, token_ids: Any, name: str, param: str) -> None:
        for token in token_ids:
            if not (type(token) is int or is_whole(token)) or not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} has the token id {token!r}, but ids run from 0 to {self._vocab_size - 1:,}", param=param
                )
