"""A decoder's architecture, in terms that no family owns. What a layer does is in the configs of its own blocks."""

from dataclasses import dataclass, replace
from typing import Self

from pallasite.model.errors import OptionError
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.cache import FixedState, LayerGroups, PoolLayout
from pallasite.model.layers.delta_net import DeltaNetConfig
from pallasite.model.layers.latent_attention import LatentAttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mamba import MambaConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.layers.per_layer_inputs import PerLayerEmbeddingConfig
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.mixer_specs import MixerSpec
from pallasite.model.ops.state_types import ConvolutionSpec
from pallasite.sharding.axes import Axis
from pallasite.sharding.pipeline import split_layers


@dataclass(frozen=True)
class EmbeddingConfig:
    """From token ids to the first layer's input."""

    scale: float = 1.0
    learned_positions: bool = False
    per_layer: PerLayerEmbeddingConfig | None = None


@dataclass(frozen=True)
class HeadConfig:
    """From the last layer's output to logits."""

    norm: NormConfig
    tied: bool = False  # its matrix is the embedding's
    scale: float = 1.0  # multiplies the logits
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
    has_large_keys: bool = False  # so large that rounding them to 16 bits changes its answers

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
    def mixer_specs(self) -> tuple[MixerSpec, ...]:
        """Each kind of mixer that has a kernel of its own, once."""
        mixers = [layer.mixer for layer in self.layers]
        with_specs = (LatentAttentionConfig, MambaConfig, DeltaNetConfig)
        others = (mixer.spec for mixer in mixers if isinstance(mixer, with_specs))
        histories = (mixer.cache.convolution for mixer in mixers if isinstance(mixer.cache, FixedState))
        convolutions = (ConvolutionSpec(num_earlier + 1, channels) for num_earlier, channels in histories)
        return (*self.attention_specs, *dict.fromkeys(others), *dict.fromkeys(convolutions))

    @property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups.of([layer.mixer.cache for layer in self.layers])

    def pool_layout(self, span: range, shards: int) -> PoolLayout:
        """Of one device. The groups are the whole model's, which the scheduler knows."""
        own_caches = tuple(layer.mixer.cache for layer in self.sharded(shards).layers)
        return replace(self.layer_groups, cache_of_layer=own_caches).pool_layout(span)

    @property
    def short_context(self) -> int | None:
        """With LongRoPE, the longest sequence that its short factors serve."""
        rotaries = (layer.mixer.rotary for layer in self.layers)
        return min((each.short_context for each in rotaries if each and each.long_frequencies), default=None)

    def for_sequences_of(self, length: int | None) -> Self:
        """LongRoPE has one set of factors for every request, since a key in the cache has been turned for good."""
        short_context = self.short_context
        if short_context is None or short_context >= self.context_length:
            return self
        if length is None or length <= short_context:
            return replace(self, context_length=short_context)
        return replace(self, layers=tuple(_with_long_frequencies(layer) for layer in self.layers))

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
        if stages > 1 and (self.embedding.per_layer or any(spec.borrows_cache for spec in self.attention_specs)):
            raise OptionError(
                f"pipeline_parallel_size is {stages}, but per-layer embeddings and layers that share a cache cannot "
                "be parted between stages; use tensor_parallel_size instead"
            )
        return split_layers(len(self.layers), stages)


def _with_long_frequencies(layer: LayerConfig) -> LayerConfig:
    rotary = layer.mixer.rotary
    if rotary is None or rotary.long_frequencies is None:
        return layer
    long = replace(rotary, frequencies=rotary.long_frequencies, long_frequencies=None)
    return replace(layer, mixer=replace(layer.mixer, rotary=long))  # type: ignore[type-var]
