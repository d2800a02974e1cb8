"""The ops on windows of equal length, with no cache, so that a decoder can be observed and differentiated."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops, total
from pallasite.model.ops.reference.attention import MASKED, adjust_scores, rotate, split_heads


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
        windows = jax.tree.map(lambda part: part.reshape(-1, self.length, part.shape[-1]), (total(qkv), rotation))
        return jax.lax.map(lambda window: _attend(window[0], window[1], spec), windows).reshape(len(qkv), -1), pages


def _attend(
    qkv: Float[Array, "length fused"], rotation: Rotation | None, spec: AttentionSpec
) -> Float[Array, "length heads*head"]:
    queries, keys, values = split_heads(qkv, spec)
    grouped = rotate(queries, rotation).reshape(len(qkv), spec.kv_heads, -1, spec.head_size)
    distances = jnp.arange(len(qkv)) - jnp.arange(len(qkv))[:, None]
    scores = adjust_scores(jnp.einsum("rhgd,khd->hgrk", grouped, rotate(keys, rotation)), distances, spec)
    visible = (distances <= 0) & (distances > -(spec.window or len(qkv)))
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return jnp.einsum("hgrk,khd->rhgd", weights, values).reshape(len(qkv), -1)
