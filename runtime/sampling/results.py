"""The sampler's result: packed on the device into one integer array, so that it takes one transfer, and read here."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallasite.runtime.config.sampling_params import MAX_LOGPROBS

TOKEN, RANK, LOGPROB = range(3)  # columns; logprobs are there as the bits of their floats
TOP_LOGPROBS = slice(3, 3 + MAX_LOGPROBS)
TOP_IDS = slice(TOP_LOGPROBS.stop, TOP_LOGPROBS.stop + MAX_LOGPROBS)
NUM_COLUMNS = TOP_IDS.stop
NOT_FINITE = -1  # in place of a token


class LogprobRows(NamedTuple):
    rank: Int[Array, "rows 1"]  # 1 for the likeliest token
    logprobs: Float[Array, "rows 1+top"]  # the token's own, then those of the likeliest
    top_ids: Int[Array, "rows top"]

    def packed(self) -> Int[Array, "rows columns-1"]:
        return jnp.concatenate([self.rank, lax.bitcast_convert_type(self.logprobs, jnp.int32), self.top_ids], axis=1)


class SampledToken(NamedTuple):
    """One row of the result, on the host."""

    id: int
    rank: int = 0  # 0 where no logprobs were asked for
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids, each with its logprob

    @property
    def is_finite(self) -> bool:
        return self.id != NOT_FINITE


def no_logprobs(num_rows: int) -> Int[Array, "rows columns-1"]:
    return jnp.zeros((num_rows, NUM_COLUMNS - 1), jnp.int32)


def pack_results(
    is_finite: Bool[Array, "rows"], tokens: Int[Array, "rows"], logprobs: Int[Array, "rows columns-1"]
) -> Int[Array, "rows columns"]:
    return jnp.concatenate([jnp.where(is_finite, tokens, NOT_FINITE)[:, None], logprobs], axis=1)


def read_results(results: Int[np.ndarray, "rows columns"]) -> list[SampledToken]:
    floats = results.view(np.float32)
    tokens = []
    for row, (token, rank) in enumerate(results[:, :LOGPROB].tolist()):
        if rank:
            top = zip(results[row, TOP_IDS].tolist(), floats[row, TOP_LOGPROBS].tolist(), strict=True)
            tokens.append(SampledToken(token, rank, float(floats[row, LOGPROB]), tuple(top)))
        else:
            tokens.append(SampledToken(token))
    return tokens
