"""Structured output: which tokens a grammar allows next, by way of llguidance."""

import functools
import json
import time
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pallasite.model.errors import RequestError
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.features.grammars import gbnf, lark
from pallasite.runtime.features.grammars.caller import Caller
from pallasite.runtime.features.grammars.matcher import new_matcher, on_deep_stack
from pallasite.runtime.features.grammars.trials import Trials
from pallasite.runtime.text.tokenizer import Tokenizer

# The whole batch waits for a mask. Processor time past the first figure is owed, and a debt past the second is fatal.
SECONDS_A_MASK, MOST_SECONDS_OWED = 0.005, 0.5
REMEMBERED_GRAMMARS = 8  # the prompts of a call or a job mostly share one


class Grammar:
    """One sample's place in a grammar."""

    def __init__(self, matcher: LLMatcher, unenforced_keywords: Sequence[str] = ()) -> None:
        self._matcher, self._seconds_owed = matcher, 0.0
        self.unenforced_keywords = unenforced_keywords

    @property
    def error(self) -> RequestError | None:
        if self._seconds_owed > MOST_SECONDS_OWED:
            return RequestError(
                "structured_outputs takes too long to follow; make it simpler or less ambiguous",
                param="structured_outputs",
            )
        if not self._matcher.is_error():
            return None
        return RequestError(
            f"structured_outputs cannot be followed; mend or simplify it: {self._matcher.get_error()[:500]}",
            param="structured_outputs",
        )

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.unenforced_keywords)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed_prefix(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def masks(self, drafts: Sequence[int]) -> list[UInt32[np.ndarray, "words"]]:
        """A bit for each token that may come next, and the same after each draft token."""
        start = time.thread_time()
        masks, ahead = [self._matcher.compute_bitmask()], self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            ahead.consume_token(token)
            masks.append(ahead.compute_bitmask())
        self._seconds_owed = max(self._seconds_owed + time.thread_time() - start - SECONDS_A_MASK * len(masks), 0)
        return [np.frombuffer(mask, np.uint32) for mask in masks]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise RequestError(
                "structured_outputs needs an end token, and this model has none; leave it out",
                param="structured_outputs",
            )
        builder = _Builder(tokenizer, vocab_size, sorted(end_tokens))
        self._remembered = functools.lru_cache(REMEMBERED_GRAMMARS)(builder.build)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """The grammar at its start. Others may share it, so copy it before use."""
        schema = None if params.json is None else params.schema_text()
        grammar = self._remembered(replace(params, json=schema, choice=params.choice and tuple(params.choice)))
        if params.strict and grammar.unenforced_keywords:
            keywords = ", ".join(grammar.unenforced_keywords)
            raise RequestError(
                f"structured_outputs cannot enforce {keywords}; change the schema, or turn strict off",
                param="structured_outputs",
            )
        Caller.current().unenforced_keywords.update(grammar.unenforced_keywords)
        for keyword in grammar.unenforced_keywords:
            warnings.warn(f"the schema's {keyword} cannot be enforced, so check the output for it", stacklevel=1)
        return grammar


class _Builder:
    """Only the caller waits, and the GIL is released, so a slow grammar stalls no other request."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: list[int]) -> None:
        source = tokenizer.for_grammars()
        described = source if isinstance(source, str) else TokenizerWrapper(_Pieces(*source, end_tokens[0]))
        self._tokenizer = LLTokenizer(described, n_vocab=max(vocab_size, len(tokenizer)), eos_token=end_tokens)
        self._encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self._end_tokens, self._trials = end_tokens, Trials()

    def build(self, params: StructuredOutputsParams) -> Grammar:
        try:
            source = self._source(params)
        except (ValueError, OverflowError, RecursionError) as error:
            raise _unreadable(str(error)) from None
        trial = self._trials.run(source, is_schema=params.json is not None, abandoned=Caller.current().gone)
        if trial.error:
            raise _unreadable(trial.error)

        def start() -> Grammar:
            grammar = Grammar(new_matcher(self._tokenizer, trial.lark), trial.unenforced_keywords)
            grammar.masks(())  # a grammar that allows nothing shows only now
            if grammar.error:
                raise grammar.error
            return grammar

        return on_deep_stack(start)

    def _source(self, params: StructuredOutputsParams) -> str:
        """A schema's text, or llguidance's Lark for the other kinds."""
        if params.json is not None:
            return params.schema_text()
        if params.regex is not None:
            return json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]["lark_grammar"]
        if params.choice is not None:
            return "start: " + " | ".join(map(lark.quoted, params.choice))
        text = (params.grammar or "").removeprefix("\ufeff")
        return gbnf.to_lark(text, self._encode, self._end_tokens) if gbnf.is_gbnf(text) else lark.to_llguidance(text)


def _unreadable(cause: str) -> RequestError:
    return RequestError(
        f"structured_outputs cannot be read; mend or simplify it: {cause[:500]}", param="structured_outputs"
    )


class _Pieces:
    """A vocabulary in the shape that llguidance asks for. Calling it spells a text in single bytes."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special_token_ids: list[int], eos_token_id: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, special_token_ids, eos_token_id
        self._by_bytes = {token: id for id, token in enumerate(tokens)}

    def __call__(self, text: bytes) -> list[int]:
        return [self._by_bytes[bytes([byte])] for byte in text if bytes([byte]) in self._by_bytes]
