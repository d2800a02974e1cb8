"""Checking what callers send, and turning it into requests. Nothing that passes here can harm another request."""

import functools
import itertools
import random
import reprlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pallasite.model.config import ModelConfig
from pallasite.model.errors import ContextLengthError, RequestError
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.features.grammars.masks import GRAMMAR
from pallasite.runtime.features.grammars.thinking_budget import BudgetedConstraint, ThinkingBudget
from pallasite.runtime.features.logits_processors import check_processor
from pallasite.runtime.features.probes import Probe
from pallasite.runtime.features.token_bans import BANS, TokenBans
from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.model_defaults import read_default_settings, read_end_tokens
from pallasite.runtime.requests.prompts import Prompt, PromptReader
from pallasite.runtime.requests.request import Request
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.text.replies.syntax import ExpectedReply

if TYPE_CHECKING:
    from pallasite.runtime.features.grammars.grammar import Grammar, GrammarCompiler


class Admission:
    def __init__(self, folder: Path, config: ModelConfig, prompts: PromptReader, options: EngineOptions) -> None:
        self._config = config
        self._prompts = prompts
        self._options = options
        self.default_settings = read_default_settings(folder, options)
        self._end_tokens = read_end_tokens(folder, prompts.tokenizer, config.vocab_size)
        self._seeds = random.Random(options.seed)
        self._request_ids = itertools.count()

    def make_request(
        self, prompt: Prompt, params: SamplingParams, max_length: int, name: str, stop_at_context: bool
    ) -> Request:
        """`max_length` is the longest sequence that the KV cache holds."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling settings are a SamplingParams, not {reprlib.repr(params)}")
        params = params.snapshot()
        text, token_ids = self._prompts.read(prompt, name, self._num_kept_tokens(params))
        if stop_at_context and len(token_ids) + (params.max_tokens or 0) > self._prompts.context_length:
            params = replace(params, max_tokens=None)
        max_tokens = self._max_tokens(len(token_ids), params, max_length, name)
        self._prompts.check_ids(params.stop_token_ids or (), "stop_token_ids", param="stop_token_ids")
        self._prompts.check_ids(params.logit_bias or (), "logit_bias", param="logit_bias")
        self._prompts.check_ids(params.allowed_token_ids or (), "allowed_token_ids", param="allowed_token_ids")
        params = self._with_defaults(params, max_tokens)

        reply = self._prompts.expected_reply(prompt, token_ids, params.thinking_token_budget is not None)

        if reply and not params.detokenize:
            raise RequestError(
                "tool calls and reasoning are read from the text; leave out detokenize", param="detokenize"
            )

        request_id = str(next(self._request_ids))
        sequences = [self._new_sequence(request_id, index, token_ids, params) for index in range(params.n)]
        if reply and not params.ignore_eos:
            for sequence in sequences:
                sequence.stop_token_ids |= reply.stop_token_ids
        self._attach_constraints(sequences, params, reply)
        self._attach_features(request_id, sequences, params, max_length)
        completions = [Completion(sequence, self._prompts.tokenizer, reply) for sequence in sequences]
        return Request(request_id, text, token_ids, params, self._prompts.tokenizer, completions)

    def _num_kept_tokens(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        context_length, max_tokens = self._prompts.context_length, params.max_tokens
        return context_length - (max_tokens if max_tokens is not None and max_tokens < context_length else 1)

    def _max_tokens(self, prompt_length: int, params: SamplingParams, max_length: int, name: str) -> int:
        context_length = self._prompts.context_length
        needed = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        counts = f"{name} has {prompt_length:,} tokens and asks for {needed:,} more"
        param = "prompt" if params.max_tokens is None else "max_tokens"
        if prompt_length + needed > context_length:
            message = f"{counts}, but the context is {context_length:,}; shorten it or lower max_tokens"
            raise ContextLengthError(message, param=param)
        if prompt_length + needed > max_length:
            message = f"{counts}, but the KV cache holds {max_length:,}; raise kv_cache_memory_bytes"
            raise ContextLengthError(message, param=param)
        return max_length - prompt_length if params.max_tokens is None else needed

    def _with_defaults(self, params: SamplingParams, max_tokens: int) -> SamplingParams:
        unset = {name: value for name, value in self.default_settings.items() if getattr(params, name) is None}
        seed = params.seed if params.has_seed else self._seeds.getrandbits(63)
        return replace(params, max_tokens=max_tokens, seed=seed, **unset)

    def _new_sequence(self, request_id: str, index: int, token_ids: list[int], params: SamplingParams) -> Sequence:
        scores_prompt = index == 0 and params.prompt_logprobs is not None
        end_tokens = frozenset() if params.ignore_eos else self._end_tokens
        return Sequence(
            token_ids=list(token_ids),
            # With prefix caching off, a salt of their own still lets a request's sequences share their prompt.
            cache_salt=b"" if self._options.enable_prefix_caching else request_id.encode(),
            num_prompt_tokens=len(token_ids),
            max_length=len(token_ids) + (params.max_tokens or 1),  # with max_tokens=0, a token is sampled and dropped
            next_logits_position=0 if scores_prompt else len(token_ids) - 1,
            scores_prompt=scores_prompt,
            params=params,
            index=index,
            stop_token_ids=end_tokens.union(params.stop_token_ids or ()),
        )

    def _attach_constraints(
        self, sequences: list[Sequence], params: SamplingParams, reply: ExpectedReply | None
    ) -> None:
        grammar, budget = self._grammar(params, reply), None
        if reply and (thinking := reply.syntax.reasoning) and (max_tokens := params.thinking_token_budget) is not None:
            budget = ThinkingBudget(max_tokens, thinking, reply, self._prompts.tokenizer, self._config.vocab_size)
        for sequence in sequences:
            own_grammar = grammar.copy() if grammar else None
            if constraint := BudgetedConstraint(budget, own_grammar) if budget else own_grammar:
                GRAMMAR.attach(sequence, constraint)

    def _grammar(self, params: SamplingParams, reply: ExpectedReply | None) -> "Grammar | None":
        shape = params.structured_outputs
        if reply is None:
            return self._grammars.compile(shape) if shape else None
        if not shape and not reply.tool_use.needs_grammar:
            return None
        if params.min_tokens or params.ignore_eos:
            cause = "with strict tools, a required call or a single call, a grammar says when to end"
            param = "min_tokens" if params.min_tokens else "ignore_eos"
            raise RequestError(f"{cause}; leave out min_tokens and ignore_eos", param=param)
        return self._grammars.compile_reply(reply, shape)

    def _attach_features(
        self, request_id: str, sequences: list[Sequence], params: SamplingParams, max_length: int
    ) -> None:
        """The slow or fallible part of each feature, done here on the caller's thread and not in a step."""
        if params.bans_tokens:
            bans = TokenBans(params, self._prompts.tokenizer, self._config.vocab_size)
            for sequence in sequences:
                BANS.attach(sequence, bans)
        if params.logits_processor is not None:
            if self._options.num_processes > 1:
                message = "a logits_processor cannot be sent to other hosts; use logit_bias, or one host"
                raise RequestError(message, param="logits_processor")
            check_processor(params.logits_processor, self._config.vocab_size, max_length)
        if probe := Probe.of(sequences[0], self._config):
            probe.attach(sequences, request_id)

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from pallasite.runtime.features.grammars.grammar import GrammarCompiler  # most programs never need llguidance

        return GrammarCompiler(self._prompts.tokenizer, self._config.vocab_size, self._end_tokens)
