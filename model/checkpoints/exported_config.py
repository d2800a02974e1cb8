"""The config.json of an export: the original's, changed to describe the model as it is now."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.rope import LAYER_TYPES

LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
LAYER_NUMBERS = ("full_attn_idxs",)  # settings that list some of the layers
HEADS_MUST_DIVIDE_WIDTH = ("llama", "gemma2", "gemma3_text")  # transformers 5 checks it, whatever head_dim says


def exported_config(original: bytes, blueprint: Blueprint, is_tied: bool, dtype: str) -> bytes:
    values = json.loads(original)
    text = values.get("text_config") or values  # the part that describes the language model
    wanted = replace(blueprint.config, head=replace(blueprint.config.head, tied=is_tied))
    values.pop("quantization_config", None)
    for part in (values, text):
        part.update(tie_word_embeddings=is_tied, torch_dtype=dtype, dtype=dtype)
    if blueprint.origin.layers is not None:
        warn_if_transformers_refuses(values)
        _keep_layers(text, blueprint.origin.layers)
        if text.get("model_type") == "smollm3":  # without this list, its layers' numbers say which have no rotation
            text["no_rope_layers"] = [int(layer.mixer.rotary is not None) for layer in wanted.layers]
    if not _describes(values, wanted):  # the windows followed from the layers' numbers, which have changed
        text["layer_types"] = [LAYER_TYPES[bool(getattr(each.mixer.cache, "window", None))] for each in wanted.layers]
    if not _describes(values, wanted):
        raise OptionError(
            f"no config.json of the type {values.get('model_type')} describes what pruning left of "
            f"{blueprint.origin.model}, whose layers differ by their numbers; export the original"
        )
    return json.dumps(values, indent=2).encode()


def warn_if_transformers_refuses(values: dict[str, Any]) -> None:
    text = values.get("text_config") or values
    kind, heads, width = (text.get(name) for name in ("model_type", "num_attention_heads", "hidden_size"))
    if kind in HEADS_MUST_DIVIDE_WIDTH and heads and width and width % heads:
        warnings.warn(
            f"transformers 5 opens a {kind} only if its heads divide its width, and {heads} do not divide {width:,}; "
            "Pallasite runs it, but for an export prune to another number of heads",
            stacklevel=1,
        )


def _keep_layers(settings: dict[str, Any], kept: Sequence[int]) -> None:
    count_name = next(name for name in LAYER_COUNTS if name in settings)
    for name, value in settings.items():
        if "layer" in name and isinstance(value, list) and len(value) == settings[count_name]:
            settings[name] = [value[layer] for layer in kept]
        elif name in LAYER_NUMBERS and isinstance(value, list):
            settings[name] = [place for place, layer in enumerate(kept) if layer in value]
    settings[count_name] = len(kept)


def _describes(values: dict[str, Any], wanted: ModelConfig) -> bool:
    settings = CheckpointConfig(values)
    try:
        described = family_of(settings).read_config(settings)
    except CheckpointError:
        return False
    # An engine has chosen one of LongRoPE's two sets of factors, and the file keeps both.
    return wanted in (described, described.for_sequences_of(wanted.context_length))
