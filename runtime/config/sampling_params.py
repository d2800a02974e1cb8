"""How one request is sampled, and when it stops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from typing import Any, TypeVar

from pallasite.model.errors import RequestError
from pallasite.model.patch import Patch
from pallasite.runtime.config.declared import (
    SEED,
    SWITCH,
    Rule,
    check_settings,
    is_real,
    is_whole,
    nearest_name,
    real,
    setting,
    whole,
)
from pallasite.runtime.config.structured_params import StructuredOutputsParams

MAX_SAMPLES = 1024
MAX_LOGPROBS = 20
MAX_BEAM_WIDTH = 16  # each beam reports that many next tokens, beside the end tokens
MAX_BIASES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 128
MAX_ALLOWED_TOKENS = 2**20
NO_SEED = -1  # as in vLLM
# What applies when neither the caller nor the model's generation_config.json says otherwise.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def _few(items: object) -> bool:
    return isinstance(items, list | tuple | set | frozenset) and len(items) <= MAX_STOPS


def _are_stops(stop: Any) -> bool:
    stops = [stop] if isinstance(stop, str) else stop
    return _few(stops) and all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops)


def _are_biases(biases: object) -> bool:
    return (
        isinstance(biases, Mapping)
        and len(biases) <= MAX_BIASES
        and all(is_whole(token) and is_real(bias) and -100 <= bias <= 100 for token, bias in biases.items())
    )


def _are_bad_words(words: object) -> bool:
    return (
        isinstance(words, list | tuple | set | frozenset)
        and len(words) <= MAX_BAD_WORDS
        and all(isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_LENGTH for word in words)
    )


def _are_allowed_ids(ids: object) -> bool:
    is_listed = isinstance(ids, list | tuple | set | frozenset | range)
    return is_listed and 0 < len(ids) <= MAX_ALLOWED_TOKENS and all(map(is_whole, ids))  # type: ignore


def _are_patches(patches: object) -> bool:
    listed = patches if isinstance(patches, list | tuple) else [patches]
    return all(isinstance(patch, Patch) for patch in listed)


BAD_WORDS = Rule(
    list[str], f"a list of up to {MAX_BAD_WORDS} strings of 1 to {MAX_BAD_WORD_LENGTH} characters", _are_bad_words
)
ALLOWED_IDS = Rule(list[int], "a list of one or more token ids", _are_allowed_ids)
KEPT_TOKENS = Rule(int, "a whole number of at least 1, or -1", lambda v: is_whole(v) and (v >= 1 or v == -1))
STOPS = Rule(list[str], f"a string of 1 to {MAX_STOP_LENGTH} characters, or up to {MAX_STOPS} of them", _are_stops)
TOKEN_IDS = Rule(list[int], f"a list of up to {MAX_STOPS} token ids", lambda ids: _few(ids) and all(map(is_whole, ids)))
BIASES = Rule(dict, f"a dict from up to {MAX_BIASES} token ids to numbers from -100 to 100", _are_biases)
STRUCTURE = Rule(dict, "a StructuredOutputsParams", lambda value: isinstance(value, StructuredOutputsParams))
LAYERS = Rule(list, "a list of layer numbers", lambda v: isinstance(v, list | tuple | range) and all(map(is_whole, v)))
VECTORS = Rule(dict, "a dict from layer numbers to vectors", lambda v: isinstance(v, Mapping) and all(map(is_whole, v)))
PATCHES = Rule(list, "a pallasite.Patch, or a list of them", _are_patches)
FUNCTION = Rule(object, "a function of (logits, token_ids, length)", callable)


Settings = TypeVar("Settings", bound=type)


def _with_older_keywords(settings: Settings) -> Settings:
    """Scripts for older releases of vLLM pass these. A misspelt keyword is told the nearest name."""
    initialize, names = settings.__init__, {field.name for field in fields(settings)}  # type: ignore[misc]

    @functools.wraps(initialize)
    def __init__(self: Any, **keywords: Any) -> None:
        keywords.pop("spaces_between_special_tokens", None)
        if keywords.pop("best_of", None) not in (None, keywords.get("n", 1)):
            raise RequestError("Pallasite does not support a best_of other than n; leave it out", param="best_of")
        if (guided := keywords.pop("guided_decoding", None)) is not None:
            if keywords.get("structured_outputs"):
                raise RequestError("guided_decoding is the older name of structured_outputs; give one of them")
            keywords["structured_outputs"] = guided
        if unknown := min(keywords.keys() - names, default=None):
            advice = nearest_name(unknown, names) or "docs/reference.md lists them"
            raise TypeError(f"SamplingParams has no setting {unknown!r}; {advice}")
        initialize(self, **keywords)

    settings.__init__ = __init__  # type: ignore[misc]
    return settings


@_with_older_keywords
@dataclass(kw_only=True)
class SamplingParams:
    """Settings apply in this order: the processor, logit bias, penalties, temperature, `min_p`, `top_k`, `top_p`."""

    n: int = setting(1, whole(1, MAX_SAMPLES), "Samples for each prompt.", flag=False)
    max_tokens: int | None = setting(None, whole(0), "Most tokens to generate. Default: until the context is full.")
    min_tokens: int = setting(0, whole(0), "Fewest tokens to generate before any stop applies.")
    thinking_token_budget: int | None = setting(
        None, whole(0), "Most tokens of reasoning, which is then ended, and returned apart from the answer."
    )
    temperature: float | None = setting(None, real(0, 1e6), "0 is greedy. Default: the model's, or 1.")
    top_p: float | None = setting(None, real(0, 1), "Keep the likeliest tokens that add up to this probability.")
    top_k: int | None = setting(None, whole(-1), "Keep this many of the likeliest tokens; 0 or -1 keeps all.")
    min_p: float | None = setting(None, real(0, 1), "Drop tokens below this share of the likeliest one's probability.")
    seed: int | None = setting(None, SEED, "The same seed gives the same output; -1 is no seed.", flag=False)
    stop: str | Sequence[str] | None = setting(None, STOPS, "Stop before this text.")
    stop_token_ids: Sequence[int] | None = setting(None, TOKEN_IDS, "Stop at this token, as at an end token.")
    include_stop_str_in_output: bool = setting(False, SWITCH, "Keep the stop string or stop token in the text.")
    ignore_eos: bool = setting(False, SWITCH, "Go on past the model's end tokens.")
    bad_words: Sequence[str] | None = setting(None, BAD_WORDS, "Never generate this word.")
    allowed_token_ids: Sequence[int] | None = setting(None, ALLOWED_IDS, "Generate only these tokens.", flag=False)
    truncate_prompt_tokens: int | None = setting(
        None, KEPT_TOKENS, "Keep only this many of the prompt's last tokens; -1 keeps what leaves room for max_tokens."
    )
    detokenize: bool = setting(True, SWITCH, "Turn the tokens into text.", flag=False)
    presence_penalty: float = setting(0.0, real(-2, 2), "Subtracted from the logit of each token already generated.")
    frequency_penalty: float = setting(0.0, real(-2, 2), "Subtracted once for each time that a token was generated.")
    repetition_penalty: float | None = setting(
        None, real(1e-3, 1e3), "Above 1, discourages every token of the prompt and the output."
    )
    logit_bias: Mapping[int, float] | None = setting(None, BIASES, "Added to these tokens' logits.", flag=False)
    logprobs: int | None = setting(
        None, whole(0, MAX_LOGPROBS), "Report each token's logprob, and this many of the likeliest.", flag=False
    )
    prompt_logprobs: int | None = setting(None, whole(0, MAX_LOGPROBS), "The same for the prompt.", flag=False)
    skip_special_tokens: bool = setting(True, SWITCH, "Leave special tokens out of the text.")
    structured_outputs: StructuredOutputsParams | None = setting(None, STRUCTURE, "The output's shape.", flag=False)
    hidden_states: Sequence[int] | None = setting(None, LAYERS, "Return these layers' hidden states.", flag=False)
    steering: Mapping[int, Any] | None = setting(None, VECTORS, "Added to these layers' hidden states.", flag=False)
    patches: Patch | Sequence[Patch] | None = setting(None, PATCHES, "Changes to the residual stream.", flag=False)
    logits_processor: Callable[..., Any] | None = setting(None, FUNCTION, "Changes the logits, in JAX.", flag=False)

    def __post_init__(self) -> None:
        check_settings(self, RequestError)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}", param="min_tokens"
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need the text; leave out stop or detokenize=False", param="stop")
        if self.structured_outputs and (self.min_tokens or self.ignore_eos):
            raise RequestError(
                "with structured_outputs the grammar says when to end; leave out min_tokens and ignore_eos",
                param="min_tokens" if self.min_tokens else "ignore_eos",
            )

    def snapshot(self) -> "SamplingParams":
        """A copy, checked again, that later changes to these settings or to their lists and dicts do not reach."""
        copies: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Mapping):
                copies[field.name] = dict(value)
            elif isinstance(value, list | set):
                copies[field.name] = value.copy()
        return replace(self, **copies)

    @property
    def bans_tokens(self) -> bool:
        return bool(self.bad_words or self.allowed_token_ids)

    @property
    def has_seed(self) -> bool:
        return self.seed not in (None, NO_SEED)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class BeamSearchParams:
    beam_width: int = setting(MISSING, whole(1, MAX_BEAM_WIDTH), "Sequences kept at each step, and returned.")
    max_tokens: int = setting(MISSING, whole(1), "Most tokens to generate.")
    length_penalty: float = setting(1.0, real(-10, 10), "A sequence's logprob is divided by its length to this power.")
    _: KW_ONLY
    ignore_eos: bool = setting(False, SWITCH, "Go on past the model's end tokens.")

    def __post_init__(self) -> None:
        check_settings(self, RequestError)
