"""The config.json of a model whose widths were pruned, so that it loads and exports like any other."""

import json
from collections.abc import Iterator
from typing import Any

from pallasite.model.checkpoints.exported_config import warn_if_transformers_refuses
from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.training.widths import Widths

NO_HEAD_SIZE = ("gpt_neox",)  # we would read a head_dim, but transformers divides the width by the heads


def narrow_config_file(original: bytes, widths: Widths) -> bytes:
    """Families name their sizes differently, so each way is tried until the family reads back what is wanted."""
    values = json.loads(original)
    wanted = widths.applied_to(_read(values))
    is_sayable = not (widths.heads or widths.kv_heads) or values.get("model_type") not in NO_HEAD_SIZE
    for settings in _ways_to_say(widths, wanted) if is_sayable else ():
        changed = _with_settings(values, settings)
        try:
            found = _read(changed)
        except CheckpointError:
            continue
        if found == wanted:
            warn_if_transformers_refuses(changed)
            return json.dumps(changed, indent=2).encode()
    raise OptionError(
        f"no config.json of the type {values.get('model_type')} describes a model with {widths}; "
        "leave that out, or use --drop-layers"
    )


def _ways_to_say(widths: Widths, wanted: ModelConfig) -> Iterator[dict[str, Any]]:
    heads = {}
    if widths.heads or widths.kv_heads:
        spec = wanted.attention_specs[0]
        heads = {"num_attention_heads": spec.heads, "num_key_value_heads": spec.kv_heads, "head_dim": spec.head_size}
    if not (width := widths.mlp_width):
        yield heads
        return
    for name in ("intermediate_size", "n_inner", "shared_intermediate_size"):
        yield heads | {name: width}
    yield heads | {"intermediate_size": width, "block_ff_dim": width, "block_auto_adjust_ff_dim": False}


def _with_settings(values: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    if text := values.get("text_config"):
        return values | {"text_config": text | settings}
    return values | settings


def _read(values: dict[str, Any]) -> ModelConfig:
    settings = CheckpointConfig(values)
    return family_of(settings).read_config(settings)
