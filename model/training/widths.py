"""Making every layer narrower: fewer feed-forward channels, and fewer attention heads."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.training.named_tensors import NamedTensors
from pallasite.model.weights import Name

KeptInputs = Mapping[Name, Int[np.ndarray, "kept"]]  # of each "mlp_out" and "attention_out" that loses some


@dataclass(frozen=True)
class Widths:
    """What every layer is to have. None leaves a size as it is."""

    mlp_width: int | None = None
    heads: int | None = None
    kv_heads: int | None = None

    def __bool__(self) -> bool:
        return bool(self.mlp_width or self.heads or self.kv_heads)

    def __str__(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {size}" for name, size in asdict(self).items() if size)

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """Refuses sizes that pruning cannot reach."""
        layers = config.layers
        if self.mlp_width:
            layers = tuple(replace(layer, feed_forward=self._mlp(layer, self.mlp_width)) for layer in layers)
        if self.heads or self.kv_heads:
            if not config.attention_specs:
                raise OptionError("this model has no plain attention, so its heads cannot be pruned; use --mlp-width")
            layers = tuple(replace(layer, mixer=self._mixer(layer)) for layer in layers)
        return replace(config, layers=layers)

    def _mlp(self, layer: LayerConfig, width: int) -> MlpConfig:
        mlp = layer.feed_forward
        assert isinstance(mlp, MlpConfig), "experts are refused earlier"
        if width >= mlp.hidden_width:
            raise OptionError(f"--mlp-width is {width:,}, but the model has {mlp.hidden_width:,}; ask for fewer")
        return replace(mlp, hidden_width=width)

    def _mixer(self, layer: LayerConfig) -> Any:
        mixer = layer.mixer
        if not isinstance(mixer, AttentionConfig):
            return mixer
        ties = {
            "share one norm": mixer.joint_norm_eps is not None,
            "have ALiBi slopes that follow from their number": mixer.spec.alibi_slopes,
            "read another layer's cache": mixer.spec.borrows_cache,
        }
        if tie := next((tie for tie, holds in ties.items() if holds), None):
            raise OptionError(f"this model's heads {tie}, so they cannot be pruned; leave out --heads and --kv-heads")
        return replace(mixer, spec=self._spec(mixer.spec))

    def _spec(self, spec: AttentionSpec) -> AttentionSpec:
        """Of the layouts that fit what was asked, the one that keeps the most KV heads, and then the most heads."""
        for kv_heads in range(spec.kv_heads, 0, -1):
            for heads in range(spec.heads // spec.kv_heads * kv_heads, 0, -kv_heads):
                is_asked = self.heads in (None, heads) and self.kv_heads in (None, kv_heads)
                removes_some = heads < spec.heads if self.heads else kv_heads < spec.kv_heads
                if is_asked and removes_some:
                    return replace(spec, heads=heads, kv_heads=kv_heads)
        raise OptionError(
            f"the model has {spec.heads} heads, {spec.heads // spec.kv_heads} for each of {spec.kv_heads} KV heads, "
            "and pruning leaves every KV head the same number; ask for fewer, with --heads a multiple of --kv-heads"
        )


def keep_inputs(weights: NamedTensors, kept: KeptInputs, config: ModelConfig) -> NamedTensors:
    """Cuts those inputs out of the output projections, and the rows that make them out of the projections before."""
    tensors = dict(weights.tensors)
    for name, inputs in kept.items():
        assert name.layer is not None
        tensors[name] = _taken(tensors[name], inputs, axis=1)
        block, rows = _rows_that_make(name.block, inputs, weights.config.layers[name.layer])
        for own in (Name(block, name.layer), Name(block, name.layer, "bias")):
            if own in tensors:
                tensors[own] = _taken(tensors[own], rows, axis=0)
    return NamedTensors(config, tensors)


def elements_of(heads: Int[np.ndarray, "heads"], head_size: int) -> Int[np.ndarray, "heads*head"]:
    return (heads[:, None] * head_size + np.arange(head_size)).ravel()


def _rows_that_make(
    block: str, inputs: Int[np.ndarray, "kept"], layer: LayerConfig
) -> tuple[str, Int[np.ndarray, "rows"]]:
    mlp, attention = layer.feed_forward, layer.mixer
    if block == "mlp_out":
        assert isinstance(mlp, MlpConfig)
        return "mlp_in", _fused([(inputs, mlp.hidden_width)] * (2 if mlp.activation.gated else 1))
    assert isinstance(attention, AttentionConfig)
    spec = attention.spec
    kv_heads = np.unique(inputs // spec.head_size // (spec.heads // spec.kv_heads))
    queries = inputs, spec.heads * spec.head_size
    keys = elements_of(kv_heads, spec.head_size), spec.kv_heads * spec.head_size
    if attention.values_are_keys:
        return "query_and_key", _fused([queries, keys])
    return "qkv", _fused([queries, keys, keys, queries] if attention.output_gate else [queries, keys, keys])


def _fused(parts: list[tuple[Int[np.ndarray, "_kept"], int]]) -> Int[np.ndarray, "rows"]:
    """Each part is its kept rows and its whole size."""
    starts = np.cumsum([0, *(size for _, size in parts[:-1])])
    return np.concatenate([start + rows for start, (rows, _) in zip(starts, parts, strict=True)])


def _taken(tensor: Any, indexes: Int[np.ndarray, "kept"], axis: int) -> Any:
    if isinstance(tensor, Matrix):
        return Matrix.of(_taken(tensor.values, indexes, axis))
    return jax.device_put(np.asarray(tensor).take(indexes, axis))
