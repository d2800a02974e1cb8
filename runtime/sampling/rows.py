"""Sampling settings as arrays, so that they are data to the compiled step and never shapes."""

import hashlib
from collections.abc import Collection
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.model.ops.draw_types import DrawSettings
from pallasite.runtime.config.sampling_params import MAX_BIASES, MAX_STOPS, SamplingParams

MAX_BIAS_ENTRIES = MAX_BIASES + 2 * MAX_STOPS  # a request's biases, its stop tokens and the model's
NO_TOKEN = np.iinfo(np.int32).max
SMALLEST_TEMPERATURE = 1e-30  # XLA would flush a smaller one to zero


class SamplerLevel(IntEnum):
    """How much of the sampler a request needs. Each level includes those before it."""

    PLAIN = 0  # greedy, temperature and min_p
    REPORTING = 1  # logprobs, masks and biases, which take a few passes over the vocabulary
    FULL = 2  # top_k, top_p and penalties, which take many

    @classmethod
    def of(cls, params: SamplingParams) -> "SamplerLevel":
        penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        filtered = params.temperature and ((params.top_k or 0) > 0 or params.top_p != 1)
        if penalized or filtered:
            return cls.FULL
        reports_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        biased = params.logit_bias or params.min_tokens
        return cls.REPORTING if reports_logprobs or biased else cls.PLAIN


class SamplerRows(NamedTuple):
    """One row for each slot, or for each token to be sampled."""

    key: UInt32[Any, "*rows 2"]
    temperature: Float[Any, "*rows"]
    min_p: Float[Any, "*rows"]
    top_k: Int[Any, "*rows"]  # 0 keeps all
    top_p: Float[Any, "*rows"]
    presence_penalty: Float[Any, "*rows"]
    frequency_penalty: Float[Any, "*rows"]
    repetition_penalty: Float[Any, "*rows"]
    prompt_length: Int[Any, "*rows"]
    min_length: Int[Any, "*rows"]  # stop tokens are banned until the sequence is this long
    logprobs: Int[Any, "*rows"]  # -1 for none
    prompt_logprobs: Int[Any, "*rows"]
    bias_ids: Int[Any, "*rows entries"]  # padded with ids past the vocabulary
    biases: Float[Any, "*rows entries"]  # minus infinity marks a stop token

    def of_slots(self, slots: Int[Array, "rows"]) -> "SamplerRows":
        return SamplerRows._make(column[slots] for column in self)

    @property
    def is_random(self) -> Bool[Array, "*rows"]:
        return self.temperature > 0

    @property
    def is_biased(self) -> Bool[Array, "*rows"]:
        return self.bias_ids[..., 0] != NO_TOKEN

    @property
    def is_penalized(self) -> Bool[Array, "*rows"]:
        return (self.presence_penalty != 0) | (self.frequency_penalty != 0) | (self.repetition_penalty != 1)

    def draw_settings(self, positions: Int[Array, "rows"]) -> DrawSettings:
        return DrawSettings(self.key, positions, self.temperature, self.min_p, self.top_k, self.top_p)


def sampler_row(
    params: SamplingParams, index: int = 0, prompt_length: int = 0, stop_token_ids: Collection[int] = ()
) -> SamplerRows:
    """The row of a request's `index`-th sequence, on the host."""
    entries = list((params.logit_bias or {}).items())
    if params.min_tokens:
        entries += [(token, -np.inf) for token in stop_token_ids]
    bias_ids = np.full(MAX_BIAS_ENTRIES, NO_TOKEN, np.int32)
    bias_ids[: len(entries)] = [token for token, _ in entries]
    biases = np.zeros(MAX_BIAS_ENTRIES, np.float32)
    biases[: len(entries)] = [bias for _, bias in entries]
    digest = hashlib.sha256(f"{params.seed} {index}".encode()).digest()
    return SamplerRows(
        key=np.frombuffer(digest[:8], "<u4"),
        temperature=np.float32(params.temperature and max(params.temperature, SMALLEST_TEMPERATURE)),
        min_p=np.float32(params.min_p),
        top_k=np.int32(min(max(params.top_k or 0, 0), NO_TOKEN)),
        top_p=np.float32(params.top_p),
        presence_penalty=np.float32(params.presence_penalty),
        frequency_penalty=np.float32(params.frequency_penalty),
        repetition_penalty=np.float32(params.repetition_penalty),
        prompt_length=np.int32(prompt_length),
        min_length=np.int32(prompt_length + params.min_tokens),
        logprobs=np.int32(-1 if params.logprobs is None else params.logprobs),
        prompt_logprobs=np.int32(params.prompt_logprobs or 0),
        bias_ids=bias_ids,
        biases=biases,
    )
