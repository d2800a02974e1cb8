"""SmolLM3: Llama in which some layers have no positions."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True
    )
    count, interval = settings.size("num_hidden_layers"), settings.size("no_rope_layer_interval", 4)
    has_rotary = settings.get("no_rope_layers", [(index + 1) % interval for index in range(count)])  # despite its name
    if len(has_rotary) < count:
        settings.refuse("no_rope_layers", f"each of the {count} layers needs a 1 or a 0")
    uses_window = settings.get("use_sliding_window", False)
    config = llama.read_config(settings, is_windowed=lambda index: uses_window and not has_rotary[index])
    layers = tuple(
        layer if has_rotary[index] else replace(layer, mixer=replace(layer.mixer, rotary=None))  # type: ignore[type-var]
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=layers)


SMOLLM3 = replace(llama.LLAMA, read_config=read_config)
