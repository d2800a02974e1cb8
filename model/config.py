"""A decoder's architecture, in terms that no family owns. What a layer does is in the configs of its own blocks."""

from dataclasses import dataclass, replace
from typing import Self

from pallasite.model.errors import OptionError
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.cache import LayerGroups
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.sharding.axes import Axis
from pallasite.sharding.pipeline import split_layers


@dataclass(frozen=True)
class EmbeddingConfig:
    """From token ids to the first layer's input."""

    scale: float = 1.0
    learned_positions: bool = False


@dataclass(frozen=True)
class HeadConfig:
    """From the last layer's output to logits."""

    norm: NormConfig
    tied: bool = False  # its matrix is the embedding's
    soft_cap: float | None = None  # cap * tanh(logit / cap)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    context_length: int
    embedding: EmbeddingConfig = EmbeddingConfig()
    layers: tuple[LayerConfig, ...]
    head: HeadConfig
    overflows_float16: bool = False  # its activations need the range of bfloat16 or float32

    @property
    def mlp_width(self) -> int:
        """The most hidden units that a token activates in any feed-forward."""
        return max(layer.feed_forward.hidden_width for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.feed_forward.expert_share for layer in self.layers)

    @property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        """Each kind of attention that the layers have, once."""
        specs = (layer.mixer.spec for layer in self.layers if isinstance(layer.mixer, AttentionConfig))
        return tuple(dict.fromkeys(specs))

    @property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups.of([layer.mixer.cache for layer in self.layers])

    def sharded(self, shards: int) -> Self:
        """The sizes of what one tensor-parallel device holds, padding included."""
        shares = {layer: layer.sharded(shards) for layer in set(self.layers)}
        vocab_size = Axis("vocab", self.vocab_size).cut(shards).size
        return replace(self, vocab_size=vocab_size, layers=tuple(shares[layer] for layer in self.layers))

    def stage_spans(self, stages: int) -> list[range]:
        """The layers of each pipeline stage."""
        if stages > len(self.layers):
            raise OptionError(
                f"pipeline_parallel_size is {stages}, but the model has {len(self.layers)} layers; lower it"
            )
        return split_layers(len(self.layers), stages)
