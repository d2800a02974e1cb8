"""Models that need no download: folders for `load_format="dummy"`, and models made of shapes alone."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.loaded import Model
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import WeightFormats
from pallasite.sharding.mesh import DeviceGroup

Config = dict[str, Any]

_SMALL_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 16384,
}


def shrunk(name: str) -> Config:
    return CONFIGS[name] | _SMALL_SIZES | ({"sliding_window": 100} if "sliding_window" in CONFIGS[name] else {})


SMALL = shrunk("llama-3.1-8b")


def write_folder(config: Config, tokenizer: bool = True) -> Path:
    """The tokenizer has every id, so that the sampler works on the whole vocabulary."""
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        model = {"type": "BPE", "vocab": {str(id): id for id in range(config["vocab_size"])}, "merges": []}
        (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    return folder


def random_prompts(lengths: list[int], seed: int = 0) -> list[dict[str, list[int]]]:
    rng = np.random.default_rng(seed)
    return [{"prompt_token_ids": rng.integers(0, 2000, length).tolist()} for length in lengths]


def blueprint_of(config: Config) -> Blueprint:
    return Blueprint.find(write_folder(config, tokenizer=False), dummy=True)


def model_of_shapes(
    blueprint: Blueprint, ops: Ops, formats: WeightFormats, cache_dtype: str, devices: Any = None
) -> Model:
    group = DeviceGroup(tuple(jax.devices()[:1] if devices is None else devices), absent=True)
    return blueprint.build([group], ops, formats, cache_dtype)


def bytes_read(model: Model) -> int:
    """The weights that a step of a dense model reads: all but an embedding that is only looked up."""
    embedding = model.decoder.embedding
    return model.weight_bytes - (embedding.nbytes if embedding and not model.config.head.tied else 0)
