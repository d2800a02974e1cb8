"""What a family is: a way to read its config.json, and the names that its checkpoints give our weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pallasite.model.config import ModelConfig
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.stored_rows import StoredRows
from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.ops.reference import Activation

FUNCTIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    read_config: Callable[[CheckpointConfig], ModelConfig]
    # Our block's name to the checkpoint's modules, which are joined along their outputs. `{}` is the layer,
    # and `{expert}` the expert.
    modules: Mapping[str, tuple[str, ...]]
    prefixes: tuple[str, ...] = ("",)  # what checkpoints put before those names
    transposed_layers: bool = False  # the layers' matrices are stored as [inputs, outputs]
    # The tensors that hold all of a layer's experts, in checkpoints that have no module for each.
    stacked_experts: Mapping[str, str] = field(default_factory=dict)
    publishes_stacks: bool = False  # its checkpoints have those, so exports do
    transposed_experts: bool = False  # those are stored as [experts, inputs, outputs]
    synonyms: Mapping[str, str] = field(default_factory=dict)  # a piece of a stored name, to what is written above
    synonyms_are_new: bool = False  # they are transformers 5's names in memory; else they are the published ones
    norm_offset: float = 0.0  # a norm's scale is this plus what is stored
    buffers: tuple[str, ...] = ()  # the ends of stored names that hold no weights, such as a causal mask
    # Parts that are never loaded, such as a "vision tower", to pieces of their tensors' names. `{}` is the number of
    # layers, which is where some families keep a multi-token head.
    skipped_parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For blocks whose outputs are stored in another order, such as q, k and v head by head.
    stored_rows: Mapping[str, Callable[[LayerConfig], StoredRows]] = field(default_factory=dict)
    # Settings of published configs that change nothing, though their names say otherwise; see unknown_settings.py.
    unused_settings: tuple[str, ...] = ()

    def usual_name(self, key: str) -> str:
        for other, usual in self.synonyms.items():
            key = key.replace(other, usual)
        return key

    def published_name(self, key: str) -> str:
        return key if self.synonyms_are_new else self.other_name(key)

    def name_in_memory(self, key: str) -> str:
        """In transformers 5, and so in PEFT's adapters."""
        return self.other_name(key) if self.synonyms_are_new else key

    def other_name(self, key: str) -> str:
        for other, usual in self.synonyms.items():
            key = key.replace(usual, other)
        return key


def read_activation(settings: CheckpointConfig, name: str, default: str, gated: bool) -> Activation:
    function = settings.get(name, default)
    if function not in FUNCTIONS:
        settings.refuse(name, f"Pallasite knows {', '.join(FUNCTIONS)}")
    return Activation(FUNCTIONS[function], gated)


def read_experts(settings: CheckpointConfig, expert_width: int, renormalized: bool) -> ExpertsConfig:
    count = settings.size("num_local_experts", settings.optional_size("num_experts"))  # transformers takes either
    active = settings.size("num_experts_per_tok")
    if active > count:
        settings.refuse("num_experts_per_tok", f"there are only {count} experts")
    activation = read_activation(settings, "hidden_act", "silu", gated=True)
    return ExpertsConfig(count, active, expert_width, activation, renormalized)
