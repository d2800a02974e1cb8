"""The ops on windows of equal length, with no cache, so that a decoder can be observed and differentiated."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops, total
from pallasite.model.ops.reference.attention import MASKED, adjust_scores, rotate, split_heads
from pallasite.model.ops.reference.recurrence import Recurrence, weigh_taps
from pallasite.model.ops.state_types import StateSlots

TOKENS_A_CHECKPOINT = 32  # the backward pass keeps one state for so many tokens, and computes the others again


@dataclass(frozen=True)
class DenseOps(Ops):
    length: int = 0  # of each window

    def attention(
        self,
        qkv: Float[Array, "tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        """A window may hold several texts end to end: no token sees further back than its own position."""
        rows = total(qkv), rotation, batch.positions[:, None]
        windows = jax.tree.map(lambda part: part.reshape(-1, self.length, part.shape[-1]), rows)
        return jax.lax.map(lambda window: _attend(*window, spec=spec), windows).reshape(len(qkv), -1), pages

    def convolve(
        self,
        x: Float[Array, "tokens columns"],
        weights: Float[Array, "channels*taps"],
        bias: Float[Array, "channels"] | None,
        silu: bool,
        states: StateSlots,
        batch: FlatBatch,
    ) -> tuple[Float[Array, "tokens channels"], StateSlots]:
        """Here and in `_recur`, `states` has no slots, and only gives the shapes."""
        _, num_earlier, channels = states.convolution.shape
        padded = jnp.pad(x[:, :channels].reshape(-1, self.length, channels), [(0, 0), (num_earlier, 0), (0, 0)])
        windows = jnp.stack([padded[:, tap : tap + self.length] for tap in range(num_earlier + 1)], axis=2)
        y = weigh_taps(windows, weights).reshape(len(x), channels)
        y = y if bias is None else y + bias
        return jax.nn.silu(y) if silu else y, states

    def _recur(
        self, step: Recurrence, rows: Any, states: StateSlots, batch: FlatBatch
    ) -> tuple[Float[Array, "tokens *outputs"], StateSlots]:
        assert states.recurrence is not None
        zeros = jnp.zeros(states.recurrence.shape[1:], jnp.float32)
        windows = jax.tree.map(lambda array: array.reshape(-1, self.length, *array.shape[1:]), rows)
        outputs = jax.vmap(lambda window: _scan(step, zeros, window, self.length))(windows)
        return outputs.reshape(-1, *outputs.shape[2:]), states


def _scan(step: Recurrence, state: Float[Array, "*shape"], rows: Any, length: int) -> Float[Array, "length *outputs"]:
    def in_stretches(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -length % TOKENS_A_CHECKPOINT)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, TOKENS_A_CHECKPOINT, *array.shape[1:])

    run_stretch = jax.checkpoint(lambda state, stretch: jax.lax.scan(step, state, stretch), prevent_cse=False)
    _, outputs = jax.lax.scan(run_stretch, state, jax.tree.map(in_stretches, rows))
    return outputs.reshape(-1, *outputs.shape[2:])[:length]


def _attend(
    qkv: Float[Array, "length fused"], rotation: Rotation | None, positions: Int[Array, "length 1"], spec: AttentionSpec
) -> Float[Array, "length heads*head"]:
    queries, keys, values = split_heads(qkv, spec)
    grouped = rotate(queries, rotation).reshape(len(qkv), spec.kv_heads, -1, spec.head_size)
    distances = jnp.arange(len(qkv)) - jnp.arange(len(qkv))[:, None]
    scores = adjust_scores(jnp.einsum("rhgd,khd->hgrk", grouped, rotate(keys, rotation)), distances, spec)
    visible = (distances <= 0) & (distances >= -positions) & (distances > -(spec.window or len(qkv)))
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return jnp.einsum("hgrk,khd->rhgd", weights, values).reshape(len(qkv), -1)
