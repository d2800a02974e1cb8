"""What an architecture is: a way from GGUF metadata to config.json, and from GGUF's tensors to transformers'."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import Step
from pallasite.model.formats.gguf_blocks import matrix_from_blocks

Settings = dict[str, Any]
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")  # go to config.json
YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}
LLAMA3_RAMP = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Architecture:
    read_config: Callable[[Metadata], Settings]
    # GGUF's name of a module, or of a single tensor, to transformers'. Those of a layer follow `layer`.
    top_names: Mapping[str, str]
    layer_names: Mapping[str, str]
    layer: str = "model.layers.{}."
    steps: tuple[Step, ...] = ()

    def transformers_name(self, name: str) -> str:
        """A name that is not known stays as it is, and is then reported as unread."""
        names, prefix, rest = self.top_names, "", name
        if in_layer := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            names, prefix, rest = self.layer_names, self.layer.format(in_layer[1]), in_layer[2]
        if rest in names:
            return prefix + names[rest]
        module, _, part = rest.rpartition(".")
        return f"{prefix}{names[module]}.{part}" if module in names else name


def stated(metadata: Metadata, **keys: str) -> Settings:
    """Those of these settings that the file has."""
    return {name: value for name, key in keys.items() if (value := metadata.find(key)) is not None}


def sizes(metadata: Metadata, **keys: str) -> Settings:
    return {name: metadata.size(key) for name, key in keys.items()}


def tables(metadata: Metadata) -> Settings:
    vocab_size = metadata.tensor("token_embd.weight").shape[0]
    return {"vocab_size": vocab_size, "tie_word_embeddings": "output.weight" not in metadata.tensors}


def layer_types(metadata: Metadata, period: int) -> list[str]:
    """Unless the file says otherwise, the last layer of every `period` has no window."""
    pattern = metadata.find("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        windowed = metadata.items("attention.sliding_window_pattern", bool, metadata.layer_count)
    else:
        period = metadata.size("attention.sliding_window_pattern", period)
        windowed = [(index + 1) % period > 0 for index in range(metadata.layer_count)]
    return ["sliding_attention" if each else "full_attention" for each in windowed]


def vector(metadata: Metadata, name: str) -> np.ndarray:
    entry = metadata.tensor(name)
    if entry.type != "F32" or len(entry.shape) != 1:
        metadata.refuse("general.architecture", f"its tensor {name} must be a vector of F32")
    return matrix_from_blocks(entry.read(), entry.type).values


def rope_parameters(metadata: Metadata, theta: float = 10_000.0) -> Settings:
    rope: Settings = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", theta)}
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear", 0.0))
    scaling = metadata.get("rope.scaling.type", "linear" if factor else "none")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        metadata.refuse("rope.scaling.type", "Pallasite knows linear, yarn and longrope")
    if scaling == "yarn":
        keys = {name: f"rope.scaling.{key}" for name, key in YARN_KEYS.items()}
        keys["original_max_position_embeddings"] = "rope.scaling.original_context_length"
        return rope | {"rope_type": "yarn", "factor": factor} | stated(metadata, **keys)
    return rope | {"rope_type": "linear", "factor": factor} if scaling == "linear" and factor else rope


def scaled_rope(metadata: Metadata) -> Settings:
    """Llama 3's scaling is stored only as its result, a divisor for each frequency."""
    rope = rope_parameters(metadata)
    if "rope_freqs.weight" not in metadata.tensors:
        return rope
    if rope["rope_type"] != "default":
        metadata.refuse("rope.scaling.type", "it cannot be combined with the tensor rope_freqs.weight")
    divisors = vector(metadata, "rope_freqs.weight")
    factor = float(divisors.max())
    low, high, original = LLAMA3_RAMP.values()
    turns = original * rope["rope_theta"] ** -(np.arange(len(divisors)) / len(divisors)) / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if np.allclose(divisors * (kept + (1 - kept) / factor), 1, rtol=1e-4):
        return rope | {"rope_type": "llama3", "factor": factor, **LLAMA3_RAMP}
    each = divisors.tolist()
    return rope | {"rope_type": "longrope", "short_factor": each, "long_factor": each, "attention_factor": 1.0}
