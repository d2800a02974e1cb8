"""The one differentiable model: the engine's own blocks as an ordinary Flax module, with no cache."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, Tap, compiled_layer
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.cache import FixedState
from pallasite.model.loaded import Model
from pallasite.model.ops.batch import FlatBatch, RowBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.patch import RESIDUAL, Patch, check_layer
from pallasite.model.training.inspection import Inspection
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.training.sites import Place, Sites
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
        token_ids = self._checked_ids(token_ids)
        hidden = self.run_layers(DifferentiableOps(length=token_ids.shape[1]), token_ids)
        return self.unembed(hidden.reshape(*token_ids.shape, -1))

    def inspect(
        self,
        token_ids: Int[Any, "batch tokens"],
        keep: str | Iterable[str | Place] = (),
        patches: Patch | Iterable[Patch] = (),
    ) -> tuple[Float[Array, "batch tokens vocab"], dict[Place, Array]]:
        """Logits with the patches applied, and the activations that `keep` names, by site and layer."""
        token_ids = self._checked_ids(token_ids)
        num_rows, length = token_ids.shape
        inspection = Inspection(Sites(self.decoder.config, num_rows, length), keep, patches)
        ops = DifferentiableOps(length=length)
        hidden = self.run_layers(ops, token_ids, run_layer=inspection.run_layer, tap=inspection.tap)
        return self.unembed(hidden.reshape(num_rows, length, -1)), inspection.activations

    def run_layers(
        self,
        ops: Ops,
        token_ids: Int[Any, "batch tokens"],
        positions: Int[Any, "batch tokens"] | None = None,
        run_layer: Callable[..., Any] = compiled_layer,
        tap: Tap | None = None,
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
        hidden, _ = decoder(ops, jnp.asarray(token_ids.ravel()), pool, batches, tap, run_layer)
        return hidden

    def unembed(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """The final norm and the head, which turn the residual stream at any layer into logits."""
        return self._logits(self._decoder_of_values().logits, hidden)

    def logit_lens(
        self, hidden_states: Mapping[int, Float[Any, "*rows width"]]
    ) -> dict[int, Float[Array, "*rows vocab"]]:
        """Logits from each of a request's hidden states. The last layer's have had the final norm already."""
        if not isinstance(hidden_states, Mapping) or any(isinstance(key, tuple) for key in hidden_states):
            raise OptionError(
                f"logit_lens takes a request's hidden_states, a dict by layer, not {reprlib.repr(hidden_states)}; "
                f"for a {RESIDUAL!r} that inspect kept, use unembed"
            )
        decoder, count = self._decoder_of_values(), len(self.decoder.config.layers)
        logits = {}
        for layer, states in hidden_states.items():
            check_layer(layer)
            if not -count - 1 <= layer <= count:
                raise OptionError(f"there is no layer {layer}; they run from 0 (the embeddings) to {count}")
            logits[layer] = self._logits(decoder.logits_of_normed if layer in (-1, count) else decoder.logits, states)
        return logits

    def _logits(self, head: Callable[..., Array], hidden: Float[Any, "*rows width"]) -> Float[Array, "*rows vocab"]:
        hidden, width = jnp.asarray(hidden), self.decoder.config.width
        if hidden.shape[-1:] != (width,):
            raise OptionError(f"the hidden states have the shape {hidden.shape}, but this model's width is {width}")
        rows = hidden.reshape(-1, width)
        return head(DifferentiableOps(), rows, RowBatch.of(len(rows))).reshape(*hidden.shape[:-1], -1)

    def _checked_ids(self, token_ids: Int[Any, "batch tokens"]) -> Int[Array, "batch tokens"]:
        token_ids = jnp.asarray(token_ids)
        if token_ids.ndim != 2 or not token_ids.size or not jnp.issubdtype(token_ids.dtype, jnp.integer):
            raise OptionError(f"the model takes integer ids as [batch, tokens], not {jax.typeof(token_ids)}")
        length, context = token_ids.shape[1], self.decoder.config.context_length
        if length > context:
            raise OptionError(f"the rows have {length:,} tokens, but the context is {context:,}; cut them")
        return token_ids

    def _decoder_of_values(self) -> Decoder:
        """Blocks hand their weights to the ops as they are, so the parameters are unwrapped first."""
        return jax.tree.map(lambda leaf: leaf[...] if is_variable(leaf) else leaf, self.decoder, is_leaf=is_variable)


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _in_float32(tensor: Any) -> Float[Array, "*shape"]:
    return jnp.asarray(tensor.dequantize(jnp.float32) if isinstance(tensor, Matrix) else tensor)
