"""Gemma 4's attention. Full layers have larger heads than windowed ones, and the last layers may borrow their cache."""

from dataclasses import replace

from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.layers.attention import AttentionConfig

USUAL_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
LAYER_SETTINGS = ("head_dim", "num_key_value_heads")  # all that per_layer_config may hold


def read_attention_of_layers(settings: CheckpointConfig, eps: float) -> list[AttentionConfig]:
    settings.require("use_bidirectional_attention", False, "vision")  # which is only between an image's tokens
    settings.require("rope_scaling")
    settings.size("sliding_window")
    if not settings.has("rope_parameters"):
        settings = settings.with_values(rope_parameters=USUAL_ROPE)
    types = llama.read_layer_types(settings, is_windowed=lambda index: (index + 1) % 6 > 0)
    types[-1] = "full_attention"  # as transformers makes it
    first_borrower = len(types) - settings.get("num_kv_shared_layers", 0)
    if not 0 < first_borrower <= len(types) or set(types[:first_borrower]) != set(types):
        settings.refuse("num_kv_shared_layers", "a layer of each type must keep a cache of its own")

    layers = []
    for index, (layer_type, own) in enumerate(zip(types, _settings_of_layers(settings, types), strict=True)):
        attention = llama.read_attention(settings.with_values(**own), layer_type)
        spec = replace(attention.spec, scale=1.0, borrows_cache=index >= first_borrower)
        values_are_keys = settings.get("attention_k_eq_v", False) and layer_type == "full_attention"
        layers.append(
            replace(attention, spec=spec, head_norm_eps=eps, normed_values=True, values_are_keys=values_are_keys)
        )
    return layers


def _settings_of_layers(settings: CheckpointConfig, types: list[str]) -> list[dict[str, int]]:
    """The published configs have "global" settings, which transformers saves as a `per_layer_config`."""
    full = {"head_dim": settings.size("global_head_dim", 512)}
    if settings.has("num_global_key_value_heads") and settings.get("attention_k_eq_v", False):
        full["num_key_value_heads"] = settings.size("num_global_key_value_heads")
    if not settings.has("per_layer_config"):
        return [full if layer_type == "full_attention" else {} for layer_type in types]
    listed, of_layers = settings.section("per_layer_config"), [dict[str, int]() for _ in types]
    for key in listed.values:
        if not key.isdecimal() or int(key) >= len(types) or listed.section(key).values.keys() - LAYER_SETTINGS:
            listed.refuse(key, f"Pallasite takes only a layer's number, with its {' and '.join(LAYER_SETTINGS)}")
        of_layers[int(key)] = listed.section(key).values
    return of_layers
