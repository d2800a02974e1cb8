"""The ops on windows of equal length, with no cache, so that a decoder can be observed and differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.reference import Ops, total
from pallasite.model.ops.reference.attention import MASKED, adjust_scores, rotate, split_heads
from pallasite.model.ops.reference.latent_attention import rotate_pairs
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
        pages: Any,
        batch: FlatBatch,
        spec: AttentionSpec,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads*head"], Any]:
        """A window may hold several texts end to end: no token sees further back than its own position.

        In place of pages there are the latest keys and values of each kind of attention, for layers that borrow them.
        """
        queries, keys, values = split_heads(total(qkv), spec)
        kind = spec.window or 0
        if not spec.borrows_cache:
            pages = (pages or {}) | {kind: KVPages(rotate(keys, rotation), values)}
        inputs = self._in_windows([rotate(queries, rotation), pages[kind].keys, batch.positions[:, None]])
        attended = self._attend(partial(_pattern, spec=spec, sinks=sinks), inputs, self._in_windows(pages[kind].values))
        return attended.reshape(len(queries), -1), pages

    def latent_attention(
        self,
        inputs: LatentInputs,
        up: AnyMatrix,
        rotation: Rotation,
        pages: KVPages,
        batch: FlatBatch,
        spec: LatentSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
        """With no cache to spare, each head's keys and values are made, which takes less arithmetic."""
        tokens = len(inputs.latents)
        expanded = self._product(inputs.latents, up).reshape(tokens, spec.heads, -1)
        plain_keys, values = jnp.split(expanded, [spec.key_size], axis=2)
        rotary_keys = rotate_pairs(inputs.rotary_keys[:, None], rotation, spec).repeat(spec.heads, axis=1)
        plain, rotary = jnp.split(inputs.queries.reshape(tokens, spec.heads, -1), [spec.key_size], axis=2)
        queries = jnp.concatenate([plain, rotate_pairs(rotary, rotation, spec)], axis=2) * spec.scale
        keys = jnp.concatenate([plain_keys, rotary_keys], axis=2)
        attended = self._attend(_causal_pattern, self._in_windows([queries, keys]), self._in_windows(values))
        return attended.reshape(tokens, -1), pages

    def _attend(
        self, pattern_of: Callable[..., Array], inputs: Sequence[Array], values: Array
    ) -> Float[Array, "windows length heads value"]:
        """What both kinds of attention are made of. `pattern_of` takes one window of each of the inputs."""

        def attend(window: tuple[Sequence[Array], Array]) -> Float[Array, "length heads value"]:
            own_inputs, own_values = window
            return weigh_values(pattern_of(*own_inputs), own_values)

        return jax.lax.map(attend, (inputs, values))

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
        outputs = jax.vmap(lambda window: _scan(step, zeros, window, self.length))(self._in_windows(rows))
        return outputs.reshape(-1, *outputs.shape[2:]), states

    def _in_windows(self, rows: Any) -> Any:
        return jax.tree.map(lambda array: array.reshape(-1, self.length, *array.shape[1:]), rows)


def _scan(step: Recurrence, state: Float[Array, "*shape"], rows: Any, length: int) -> Float[Array, "length *outputs"]:
    def in_stretches(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -length % TOKENS_A_CHECKPOINT)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, TOKENS_A_CHECKPOINT, *array.shape[1:])

    run_stretch = jax.checkpoint(lambda state, stretch: jax.lax.scan(step, state, stretch), prevent_cse=False)
    _, outputs = jax.lax.scan(run_stretch, state, jax.tree.map(in_stretches, rows))
    return outputs.reshape(-1, *outputs.shape[2:])[:length]


def weigh_values(
    pattern: Float[Array, "heads length length"], values: Float[Array, "length kv_heads value"]
) -> Float[Array, "length heads value"]:
    length, kv_heads, size = values.shape
    grouped = pattern.reshape(kv_heads, -1, length, length)
    return jnp.einsum("hgrk,khd->rhgd", grouped, values).reshape(length, -1, size)


def _pattern(
    queries: Float[Array, "length heads head"],
    keys: Float[Array, "length kv_heads head"],
    positions: Int[Array, "length 1"],
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None,
) -> Float[Array, "heads length length"]:
    length = len(queries)
    grouped = queries.reshape(length, spec.kv_heads, -1, spec.head_size)
    distances = jnp.arange(length) - jnp.arange(length)[:, None]
    scores = adjust_scores(jnp.einsum("rhgd,khd->hgrk", grouped, keys), distances, spec)
    visible = (distances <= 0) & (distances >= -positions) & (distances > -(spec.window or length))
    scores = jnp.where(visible, scores, MASKED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:  # the keys' share, of a softmax that has the sink too
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks.reshape(spec.kv_heads, -1, 1, 1))
    return weights.reshape(-1, length, length)


def _causal_pattern(
    queries: Float[Array, "length heads key"], keys: Float[Array, "length heads key"]
) -> Float[Array, "heads length length"]:
    scores = jnp.einsum("rhd,khd->hrk", queries, keys)
    return jax.nn.softmax(jnp.where(jnp.tri(len(queries), dtype=bool), scores, MASKED))
