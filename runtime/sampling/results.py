"""The sampler's result: packed on the device into one integer array, so that it takes one transfer, and read here."""

import struct
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallasite.runtime.config.sampling_params import MAX_LOGPROBS

# A row has the token, its rank, its logprob, the likeliest tokens' logprobs and their ids. Floats are there as bits.
ROW = struct.Struct(f"iif{MAX_LOGPROBS}f{MAX_LOGPROBS}i")
TOKEN_AND_RANK = struct.Struct("ii")
NUM_COLUMNS = ROW.size // 4
TOKEN = 0  # its column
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


def read_results(rows: bytes) -> list[SampledToken]:
    """Without NumPy, whose code a step's weights have pushed out of the caches."""
    tokens = []
    for start in range(0, len(rows), ROW.size):
        token, rank = TOKEN_AND_RANK.unpack_from(rows, start)
        if rank:
            _, _, logprob, *likeliest = ROW.unpack_from(rows, start)
            top = zip(likeliest[MAX_LOGPROBS:], likeliest[:MAX_LOGPROBS], strict=True)
            tokens.append(SampledToken(token, rank, logprob, tuple(top)))
        else:
            tokens.append(SampledToken(token))
    return tokens
