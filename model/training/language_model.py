"""The one differentiable model: the engine's own blocks as an ordinary Flax module, with no cache."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, compiled_layer
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.cache import FixedState
from pallasite.model.loaded import Model
from pallasite.model.ops.batch import FlatBatch, RowBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.weights import Name, Weights


class LanguageModel(nnx.Module):
    """Each tensor is a weight that `DifferentiableOps` takes, in the plain layout, or an `nnx.Param` that holds one."""

    def __init__(self, config: ModelConfig, tensors: Mapping[Name, Any]) -> None:
        self.decoder = Decoder(Weights.given(tensors), config)

    @classmethod
    def unpacked_from(cls, model: Model) -> "LanguageModel":
        """A copy in which every weight is a float32 `nnx.Param` that knows which tensor it is."""
        params = {name: nnx.Param(_in_float32(model.plain(name)), tensor_name=name) for name in model.names}
        return cls(model.config, params)

    def __call__(self, token_ids: Int[Any, "batch tokens"]) -> Float[Array, "batch tokens vocab"]:
        """Logits. Attention is causal, so pad short rows at their end."""
        token_ids = jnp.asarray(token_ids)
        if token_ids.ndim != 2 or not token_ids.size or not jnp.issubdtype(token_ids.dtype, jnp.integer):
            raise OptionError(f"the model takes integer ids as [batch, tokens], not {jax.typeof(token_ids)}")
        length, context = token_ids.shape[1], self.decoder.config.context_length
        if length > context:
            raise OptionError(f"the rows have {length:,} tokens, but the context is {context:,}; cut them")
        hidden = self.run_layers(DifferentiableOps(length=length), token_ids)
        return self.unembed(hidden.reshape(*token_ids.shape, -1))

    def run_layers(
        self,
        ops: Ops,
        token_ids: Int[Any, "batch tokens"],
        positions: Int[Any, "batch tokens"] | None = None,
        run_layer: Callable[..., Any] = compiled_layer,
    ) -> Float[Array, "batch*tokens width"]:
        """The last layer's output, from ops that attend within each row and so need no cache."""
        decoder = self._decoder_of_values()
        if positions is None:
            positions = jnp.arange(token_ids.size) % token_ids.shape[1]
        no_cache: Any = None
        batch = FlatBatch(
            positions=jnp.asarray(positions.ravel()),
            query_starts=jnp.array([0, token_ids.size]),
            sequence_ids=no_cache,
            token_pages=no_cache,
            context_lengths=no_cache,
            page_table=no_cache,
        )
        caches = decoder.pool_layout.arrays
        pool: list[Any] = [cache.new_slots(ops, 0) if isinstance(cache, FixedState) else no_cache for cache in caches]
        batches = [batch] * len(decoder.config.layer_groups.windows)
        hidden, _ = decoder(ops, jnp.asarray(token_ids.ravel()), pool, batches, run_layer=run_layer)
        return hidden

    def unembed(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """The final norm and the head, which turn any layer's hidden states into logits."""
        rows = jnp.asarray(hidden).reshape(-1, hidden.shape[-1])
        logits = self._decoder_of_values().logits(DifferentiableOps(), rows, RowBatch.of(len(rows)))
        return logits.reshape(*hidden.shape[:-1], -1)

    def _decoder_of_values(self) -> Decoder:
        """Blocks hand their weights to the ops as they are, so the parameters are unwrapped first."""
        return jax.tree.map(lambda leaf: leaf[...] if is_variable(leaf) else leaf, self.decoder, is_leaf=is_variable)


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _in_float32(tensor: Any) -> Float[Array, "*shape"]:
    return jnp.asarray(tensor.dequantize(jnp.float32) if isinstance(tensor, Matrix) else tensor)
