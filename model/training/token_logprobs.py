"""The log probabilities of chosen tokens, and their gradient, from the logits of a few rows at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallasite.model.decoder import Decoder
from pallasite.model.ops.batch import RowBatch
from pallasite.model.training.adapted_ops import AdaptedOps

CPU_CHUNK_ROWS, ACCELERATOR_CHUNK_ROWS = 64, 512


@jax.custom_vjp
def token_logprobs(
    head: Decoder, hidden: Float[Array, "rows width"], tokens: Int[Array, "rows"], is_wanted: Bool[Array, "rows"]
) -> Float[Array, "rows"]:
    """Rows that are not wanted cost nothing, and give zero. The head is frozen: only `hidden` gets a gradient."""
    logprobs, _ = _in_chunks(head, hidden, tokens, is_wanted, with_slopes=False)
    return logprobs


def _forward(head: Decoder, hidden: Array, tokens: Array, is_wanted: Array) -> tuple[Array, Array]:
    """A row's result depends on that row alone, so its slope is taken while its logits are at hand."""
    return _in_chunks(head, hidden, tokens, is_wanted, with_slopes=True)


def _backward(slopes: Float[Array, "rows width"], gradient: Float[Array, "rows"]) -> tuple[None, Array, None, None]:
    return None, gradient[:, None] * slopes, None, None


token_logprobs.defvjp(_forward, _backward)


@partial(jax.jit, static_argnames="with_slopes")
def _in_chunks(
    head: Decoder, hidden: Array, tokens: Array, is_wanted: Array, with_slopes: bool
) -> tuple[Float[Array, "rows"], Float[Array, "rows width"]]:
    size = min(len(hidden), CPU_CHUNK_ROWS if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_ROWS)
    wanted_first = jnp.argsort(~is_wanted)

    def add_chunk(chunk: Int[Array, ""], results: tuple[Array, Array]) -> tuple[Array, Array]:
        logprobs, slopes = results
        rows = lax.dynamic_slice_in_dim(wanted_first, chunk * size, size)
        logits, to_hidden = jax.vjp(lambda x: head.logits(AdaptedOps(), x, RowBatch.of(size)), hidden[rows])
        largest = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - largest)
        total = odds.sum(-1, keepdims=True)
        chosen = jnp.take_along_axis(logits, tokens[rows, None], axis=-1)
        logprobs = logprobs.at[rows].set((chosen - largest - jnp.log(total))[:, 0])
        if with_slopes:
            [slope] = to_hidden(jax.nn.one_hot(tokens[rows], logits.shape[1]) - odds / total)
            slopes = slopes.at[rows].set(slope)
        return logprobs, slopes

    zeros = jnp.zeros(len(hidden)), jnp.zeros_like(hidden)
    logprobs, slopes = lax.fori_loop(0, -(-is_wanted.sum() // size), add_chunk, zeros)
    return jnp.where(is_wanted, logprobs, 0), jnp.where(is_wanted[:, None], slopes, 0)
