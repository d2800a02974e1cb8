"""Settings in config.json that a family never asked for.

Published configs are full of keys for training, for other tools and for sampling, so an unknown key cannot simply be
refused. It is refused if it is switched on and its name speaks of the arithmetic.
"""

import re
from collections.abc import Collection

from pallasite.model.families.checkpoint_config import CheckpointConfig

ARITHMETIC_WORDS = {
    *("rope", "mrope", "nope", "rotary", "alibi", "yarn", "ntk", "logn"),
    *("scale", "scaling", "scalar", "multiplier", "multipliers", "mup"),
    *("softcap", "softcapping", "cap", "clip", "clamp", "limit"),
    *("attn", "attention", "window", "sink", "sinks", "qk", "qkv", "kv", "causal"),
    *("norm", "layernorm", "rmsnorm", "residual", "bias", "logit", "logits"),
    *("act", "activation", "swiglu", "gate", "gated", "gating"),
    *("moe", "expert", "experts", "router", "routed", "routing"),
}
# These words outweigh those: the setting is for training, for choosing kernels, or for a part that is not loaded.
HARMLESS_WORDS = {
    *("dropout", "pdrop", "loss", "aux", "jitter", "init", "initializer", "grad", "gradient", "lr", "checkpointing"),
    *("implementation", "impl", "flash", "fused", "efficient", "fp32", "upcast", "cache", "keep"),
    *("summary", "classifier", "vision", "audio", "image", "video", "projector", "mm", "mtp", "nextn"),
}
HARMLESS_SETTINGS = {"output_attentions", "output_router_logits", "max_window_layers", "sequence_bias"}


def refuse_unknown_settings(settings: CheckpointConfig, unused: Collection[str]) -> None:
    """Call it after the family has read `settings`. `unused` are those that the family knows to change nothing."""
    if settings.has("text_config"):  # what lies beside it describes the other parts
        settings = settings.section("text_config")
    for name in settings.never_asked():
        if name not in unused and _speaks_of_arithmetic(name) and not _is_switched_off(settings.values[name]):
            settings.refuse(
                name,
                "Pallasite does not know that setting for this model_type, and ignoring it may give wrong answers; "
                "if it changes nothing, set it to null there or with hf_overrides",
            )


def _speaks_of_arithmetic(name: str) -> bool:
    words = set(re.split(r"[^a-z0-9]", name.lower()))
    is_harmless = name.startswith("_") or name in HARMLESS_SETTINGS or words & HARMLESS_WORDS
    return name == "per_layer_config" or (not is_harmless and bool(words & ARITHMETIC_WORDS))


def _is_switched_off(value: object) -> bool:
    """Null, false, zero or empty; or a factor of one."""
    return not value or (value == 1 and value is not True)
