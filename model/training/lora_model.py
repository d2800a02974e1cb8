"""A loaded model as a differentiable function of a LoRA adapter. The base stays in the format that it was loaded in."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.adapters.base import HEAD, AdapterBase
from pallasite.model.adapters.initial import initial_adapter
from pallasite.model.adapters.reading import read_adapter
from pallasite.model.adapters.writing import write_adapter
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import AnyMatrix, Matrix
from pallasite.model.formats.weight_format import MIXED
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import Layer
from pallasite.model.loaded import Model
from pallasite.model.ops.cpu import CpuOps
from pallasite.model.ops.reference import Ops
from pallasite.model.training.adapted_ops import PRODUCT, Adapted, AdaptedOps
from pallasite.model.training.frozen import Frozen
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.training.low_rank import LOW_RANK
from pallasite.model.training.token_logprobs import token_logprobs
from pallasite.model.weights import Name

KEPT_PRODUCT_BYTES = 768 << 20  # layers whose products do not fit in this compute them again in the backward pass
SMALL_MODEL_WEIGHTS = 400_000_000  # up to here even a quantized base has room for its transposes, at a byte a weight


def _rematerialized(*kept: str) -> Callable[..., Any]:
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    return jax.jit(jax.checkpoint(Layer.__call__, policy=policy, static_argnums=1), static_argnums=1)


_run_keeping_products = _rematerialized(LOW_RANK, PRODUCT)
_run_keeping_inputs = _rematerialized(LOW_RANK)


class LoRAModel:
    """Call it outside `jax.jit`: it compiles each kind of layer once, where a trace would compile every layer."""

    def __init__(self, model: Model, base: AdapterBase) -> None:
        self.base = base
        self._library = model.ops.library if isinstance(model.ops, CpuOps) else None
        self._tensors = _frozen_tensors(model)

    def new_adapter(
        self, rank: int = 16, alpha: float | None = None, target_modules: Sequence[str] | None = None, seed: int = 0
    ) -> LoRAAdapter:
        """One that changes nothing yet. `alpha` defaults to twice the rank."""
        return initial_adapter(self.base, rank, alpha, target_modules, seed)

    def load_adapter(self, adapter: str | os.PathLike[str]) -> LoRAAdapter:
        return read_adapter(adapter, self.base)

    def save_adapter(self, adapter: LoRAAdapter, folder: str | os.PathLike[str]) -> None:
        write_adapter(adapter, self.base, folder)

    def logprobs(
        self, adapter: LoRAAdapter, token_ids: Int[Any, "batch tokens"], mask: Bool[Any, "batch tokens"] | None = None
    ) -> Float[Array, "batch tokens"]:
        """Each token's log probability after those before it: zero for the first, and wherever `mask` is false."""
        token_ids = self._checked_ids(token_ids)
        mask = np.ones(token_ids.shape, bool) if mask is None else np.asarray(mask, bool)
        if mask.shape != token_ids.shape:
            raise OptionError(f"mask has the shape {mask.shape}, but token_ids have {token_ids.shape}")
        if not isinstance(adapter, LoRAAdapter):
            raise OptionError(f"logprobs takes a LoRAAdapter first, not {type(adapter).__name__}")
        self.base.check_shapes(adapter)
        positions = np.broadcast_to(np.arange(token_ids.shape[1], dtype=np.int32), token_ids.shape)
        return self.packed_logprobs(adapter, token_ids, positions, mask)

    def packed_logprobs(
        self,
        adapter: LoRAAdapter,
        token_ids: Int[np.ndarray, "batch tokens"],
        positions: Int[np.ndarray, "batch tokens"],
        mask: Bool[np.ndarray, "batch tokens"],
    ) -> Float[Array, "batch tokens"]:
        """Where `can_pack`, a row may hold several texts. Each begins at position zero, and sees only itself."""
        if HEAD in adapter.terms:
            raise OptionError("an adapter with a term for the head can be served and exported, but not trained here")
        model = self._adapted(adapter)
        ops = AdaptedOps(length=token_ids.shape[1], library=self._library)
        hidden = model.run_layers(ops, token_ids, positions, self._layer_runner(adapter, token_ids.size))
        # Each row of `hidden` predicts the token after its own.
        next_ids = np.roll(token_ids.ravel(), -1)
        is_wanted = np.roll((mask & (positions > 0)).ravel(), -1)
        logprobs = token_logprobs(self._head, hidden, jnp.asarray(next_ids), jnp.asarray(is_wanted))
        return jnp.roll(logprobs, 1).reshape(token_ids.shape)

    @property
    def can_pack(self) -> bool:
        """A recurrent state would carry one text into the next."""
        return all(isinstance(layer.mixer, AttentionConfig) for layer in self.base.config.layers)

    @cached_property
    def _unadapted(self) -> LanguageModel:
        return LanguageModel(self.base.config, self._tensors)

    @cached_property
    def _head(self) -> Any:
        return self._adapted(LoRAAdapter({})).decoder.without_layers()

    def _adapted(self, adapter: LoRAAdapter) -> LanguageModel:
        """Building blocks is slow, so the terms are put into a copy of those that were built once."""
        terms = {id(self._tensors[name]): own for name, own in adapter.terms.items()}

        def adapt(tensor: Any) -> Any:
            return Adapted(tensor, terms.get(id(tensor), ())) if isinstance(tensor, Frozen) else tensor

        return jax.tree.map(adapt, self._unadapted, is_leaf=lambda node: isinstance(node, Frozen))

    def _layer_runner(self, adapter: LoRAAdapter, num_tokens: int) -> Callable[..., Any]:
        """For one pass through the layers. As many as there is room for keep their products."""
        first_keeping = len(self.base.config.layers) - KEPT_PRODUCT_BYTES // (num_tokens * self._product_bytes)
        indexes = count()
        # This makes the first layer's inputs depend on the adapter as the others' do, so they share one program.
        zero = 0 * jax.tree.leaves(adapter)[0].ravel()[0]

        def run_layer(layer: Layer, ops: Ops, x: Array, update: Array, *rest: Any) -> Any:
            index = next(indexes)
            if index == 0:
                x, update = x + zero, update + zero
            run = _run_keeping_products if index >= first_keeping else _run_keeping_inputs
            return run(layer, ops, x, update, *rest)

        return run_layer

    @cached_property
    def _product_bytes(self) -> int:
        """Of one token's products in the widest layer."""
        outputs: Counter[int] = Counter()
        for name, axes in self.base.matrices.items():
            if name.layer is not None:
                share = self.base.config.layers[name.layer].feed_forward.expert_share
                outputs[name.layer] += axes.shape(None)[0] * (round(name.experts * share) if name.experts else 1)
        return 4 * max(outputs.values())

    def _checked_ids(self, token_ids: Any) -> Int[np.ndarray, "batch tokens"]:
        if isinstance(token_ids, jax.core.Tracer):
            raise OptionError("logprobs compiles itself a layer at a time; call it and jax.grad outside jax.jit")
        config = self.base.config
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            raise OptionError("the rows of token_ids differ in length; pad them at their end, and mask that") from None
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise OptionError(f"token_ids must be integers as [batch, tokens], not {ids.dtype}{list(ids.shape)}")
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise OptionError(f"token_ids must be from 0 to {config.vocab_size - 1:,}; pad with 0, and mask that")
        if ids.shape[1] > config.context_length:
            raise OptionError(
                f"the rows have {ids.shape[1]:,} tokens, but the context is {config.context_length:,}; cut them"
            )
        return ids.astype(np.int32)


def _frozen_tensors(model: Model) -> Mapping[Name, Any]:
    """On one device these are the engine's own arrays, except that a GPU's kernels give way to plain products."""
    is_whole = len(model.stages) == 1 and model.ops.axis.size == 1
    is_native = is_whole and isinstance(model.ops, CpuOps)
    kernels = model.ops if is_native else Ops(model.ops.dtype)

    def frozen(name: Name) -> Any:
        tensor = model.stages[0].tensors[name] if is_whole else None
        if not is_native and not isinstance(tensor, Matrix):
            tensor = jax.device_put(model.plain(name))
        return Frozen(tensor, None, kernels) if isinstance(tensor, AnyMatrix) else tensor

    tensors = {name: frozen(name) for name in model.names}
    matrices = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Frozen)}
    is_quantized = any(each.matrix.format.is_quantized for each in matrices.values())
    is_small = sum(math.prod(each.shape) for each in matrices.values()) <= SMALL_MODEL_WEIGHTS
    may_round = is_native and (is_quantized or model.formats.dtype != "float32")
    head = Name("embedding", None) if model.config.head.tied else HEAD
    for name, each in matrices.items():
        # The head meets few rows at a time, so expanding it would cost far more than the product.
        is_worth_it = name == head or (name.layer is not None and (is_small or not is_quantized))
        # Experts of several formats cannot be expanded one by one.
        if (may_round and is_worth_it) or (name.experts and each.matrix.format == MIXED):
            tensors[name] = each.with_transpose()
    return tensors
