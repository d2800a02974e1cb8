"""Structured output: which tokens a grammar allows next, by way of llguidance."""

import contextlib
import functools
import json
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pallasite.model.errors import RequestError
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.features.grammars import gbnf, lark
from pallasite.runtime.features.grammars.caller import Caller
from pallasite.runtime.features.grammars.matcher import new_matcher, on_deep_stack
from pallasite.runtime.features.grammars.schema import schema_of_lark
from pallasite.runtime.features.grammars.trials import Trial, Trials
from pallasite.runtime.text.replies.reply_grammar import ANSWER_RULE, ReplyGrammar, closed_schema
from pallasite.runtime.text.replies.syntax import ExpectedReply, Start
from pallasite.runtime.text.tokenizer import Tokenizer

# The whole batch waits for a mask. Processor time past the first figure is owed, and a debt past the second is fatal.
SECONDS_A_MASK, MOST_SECONDS_OWED = 0.005, 0.5
REMEMBERED_GRAMMARS = 8  # the prompts of a call or a job mostly share one
REMEMBERED_TRIALS = 512  # an agent sends the same tools with every request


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
        self._remembered_trials = functools.lru_cache(REMEMBERED_TRIALS)(builder.trial)
        self._remembered_replies = functools.lru_cache(REMEMBERED_GRAMMARS)(builder.build_reply)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """The grammar at its start. Others may share it, so copy it before use."""
        grammar = self._remembered(_hashable(params))
        _report_unenforced(grammar.unenforced_keywords, params.strict)
        return grammar

    def compile_reply(self, reply: ExpectedReply, answer_shape: StructuredOutputsParams | None) -> Grammar:
        """The same for a reply that may reason and call tools, where the shape holds only for the answer."""
        tools = reply.tool_use.tools
        if not tools and answer_shape and (reply.syntax.reasoning is None or reply.start is Start.ANSWERING):
            return self.compile(answer_shape)
        answer = self._remembered_trials(_hashable(answer_shape)) if answer_shape else None
        if answer and answer_shape:
            _report_unenforced(answer.unenforced_keywords, answer_shape.strict)

        trials = {}
        for name, tool in tools.items():
            with _blaming(f"the schema of the tool {name!r}"):
                trials[name] = self._remembered_trials(
                    StructuredOutputsParams(json=json.dumps(closed_schema(tool.parameters)))
                )
        whole = ReplyGrammar(
            reply, {name: schema_of_lark(trial.lark) for name, trial in trials.items()}, answer is not None
        )
        for name, tool in tools.items():
            with _blaming(f"the grammar of the tool {name!r}"):
                _report_unenforced(
                    sorted({*trials[name].unenforced_keywords, *whole.unenforced_keywords(name)}), tool.strict
                )
        with _blaming("the grammar of the tools") if tools else contextlib.nullcontext():
            return self._remembered_replies(whole.lark, answer and answer.lark)


def _hashable(params: StructuredOutputsParams) -> StructuredOutputsParams:
    schema = None if params.json is None else params.schema_text()
    return replace(params, json=schema, choice=params.choice and tuple(params.choice))


def _report_unenforced(keywords: Sequence[str], strict: bool) -> None:
    if strict and keywords:
        raise RequestError(
            f"structured_outputs cannot enforce {', '.join(keywords)}; change the schema, or turn strict off",
            param="structured_outputs",
        )
    Caller.current().unenforced_keywords.update(keywords)
    for keyword in keywords:
        warnings.warn(f"the schema's {keyword} cannot be enforced, so check the output for it", stacklevel=1)


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """A tool's schema is compiled as a structured output, but its errors must name the tool."""
    try:
        yield
    except RequestError as error:
        raise RequestError(str(error).replace("structured_outputs", subject, 1), param="tools") from None


class _Builder:
    """Only the caller waits, and the GIL is released, so a slow grammar stalls no other request."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: list[int]) -> None:
        source = tokenizer.for_grammars()
        described = source if isinstance(source, str) else TokenizerWrapper(_Pieces(*source, end_tokens[0]))
        self._tokenizer = LLTokenizer(described, n_vocab=max(vocab_size, len(tokenizer)), eos_token=end_tokens)
        self._encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self._end_tokens, self._trials = end_tokens, Trials()

    def build(self, params: StructuredOutputsParams) -> Grammar:
        trial = self.trial(params)
        return self._start(trial.lark, trial.unenforced_keywords)

    def build_reply(self, reply_lark: str, answer_lark: str | None) -> Grammar:
        """The answer's grammar has had its own trial."""
        self._try(f'{reply_lark}\n{ANSWER_RULE}: "a"', is_schema=False)
        return self._start(
            reply_lark if answer_lark is None else f"{reply_lark}\n{ANSWER_RULE}: %lark {{\n{answer_lark}\n}}"
        )

    def trial(self, params: StructuredOutputsParams) -> Trial:
        try:
            source = self._source(params)
        except (ValueError, OverflowError, RecursionError) as error:
            raise _unreadable(str(error)) from None
        return self._try(source, is_schema=params.json is not None)

    def _try(self, source: str, is_schema: bool) -> Trial:
        trial = self._trials.run(source, is_schema=is_schema, abandoned=Caller.current().gone)
        if trial.error:
            raise _unreadable(trial.error)
        return trial

    def _start(self, lark: str, unenforced_keywords: Sequence[str] = ()) -> Grammar:
        def start() -> Grammar:
            grammar = Grammar(new_matcher(self._tokenizer, lark), unenforced_keywords)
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
