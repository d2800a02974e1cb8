"""The model as an ordinary Flax module: float weights, no cache, and gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import FLOAT_FORMATS
from pallasite.model.loaded import Model
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.dense import DenseOps
from pallasite.model.weights import Name, Weights


class LanguageModel(nnx.Module):
    """The engine's own blocks. Each weight is a float32 `nnx.Param` that knows which tensor it is."""

    def __init__(self, config: ModelConfig, tensors: Mapping[Name, Any]) -> None:
        params = {name: nnx.Param(tensor, tensor_name=name) for name, tensor in tensors.items()}
        self.decoder = Decoder(Weights.given(params), config)

    @classmethod
    def unpacked_from(cls, model: Model) -> "LanguageModel":
        return cls(model.config, {name: _in_float32(model.plain(name)) for name in model.names})

    def __call__(self, token_ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens vocab"]:
        """Logits. Attention is causal, so pad short rows at their end."""
        token_ids = jnp.asarray(token_ids)
        if token_ids.ndim != 2 or not token_ids.size or not jnp.issubdtype(token_ids.dtype, jnp.integer):
            raise OptionError(f"the model takes integer ids as [batch, tokens], not {jax.typeof(token_ids)}")
        if token_ids.shape[1] > (context := self.decoder.config.context_length):
            raise OptionError(f"the rows have {token_ids.shape[1]:,} tokens, but the context is {context:,}; cut them")
        hidden = self._plain_decoder().on_windows(_FloatOps(length=token_ids.shape[1]), token_ids)
        return self.unembed(hidden.reshape(*token_ids.shape, -1))

    def unembed(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """The final norm and the head, which turn any layer's hidden states into logits."""
        rows = jnp.asarray(hidden).reshape(-1, hidden.shape[-1])
        return self._plain_decoder().logits(_FloatOps(), rows, RowBatch.of(len(rows))).reshape(*hidden.shape[:-1], -1)

    def _plain_decoder(self) -> Decoder:
        return jax.tree.map(lambda param: param[...], self.decoder, is_leaf=_is_variable)


@dataclass(frozen=True)
class NewTensors:
    """A `Source` over the parameters of a `LanguageModel`, or of its state, whole or in part."""

    model: Model
    values: Mapping[Name, Any]

    @classmethod
    def checked(cls, model: Model, weights: Any) -> "NewTensors":
        params = jax.tree.leaves(weights, is_leaf=_is_variable)
        if not params or not all(hasattr(param, "tensor_name") for param in params):
            raise OptionError("update_weights takes llm.model, or nnx.state of it, whole or in part")
        shapes = {name: cut.axes.shape(name.experts) for stage in model.stages for name, cut in stage.cuts.items()}
        for param in params:
            name, value = param.tensor_name, param[...]
            label = f"{name.block}.{name.part}" + ("" if name.layer is None else f" of layer {name.layer}")
            if value.shape != shapes.get(name):
                raise OptionError(f"{label} has the shape {value.shape}, which this model lacks; start from llm.model")
            if not jnp.isfinite(value).all():
                raise OptionError(f"{label} holds NaN or infinity, so no weight was changed; lower the learning rate")
        return cls(model, {param.tensor_name: param[...] for param in params})

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        value = self.values[name] if name in self.values else self.model.plain(name)
        dtype = value.dtype if value.dtype.name in FLOAT_FORMATS else np.float32
        return Matrix.of(np.array(value, dtype))  # a copy, since the caller may donate its arrays to a training step


@dataclass(frozen=True)
class _FloatOps(DenseOps):
    """Matrices are plain arrays here."""

    def lookup(self, matrix: Any, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return matrix[ids]

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Any, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        return lax.ragged_dot(x, matrices.swapaxes(1, 2), batch.group_sizes)

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Any) -> Float[Array, "tokens outputs"]:
        return jnp.einsum("ti,oi->to", x, matrix)


def _in_float32(tensor: Any) -> Float[Array, "*shape"]:
    return jnp.asarray(tensor.dequantize(jnp.float32) if isinstance(tensor, Matrix) else tensor)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
