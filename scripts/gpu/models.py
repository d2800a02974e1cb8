"""Models that need no download: folders for `load_format="dummy"`, and models made of shapes alone."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import WeightFormat
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.loaded import Model
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.gpu import GpuOps
from pallasite.model.ops.gpu.fp8_activations import Fp8ActivationOps
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import WeightFormats
from pallasite.pallas_kernels.triton import fp8_matmul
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


def product_calls(ops: Ops, format: WeightFormat) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """An op and the shapes of its arguments, for every tile that a product in this format can take."""

    def arguments(rows: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
        group_sizes = jax.ShapeDtypeStruct(shape[:1], np.int32)
        batch = jax.eval_shape(ExpertBatch.of, group_sizes) if len(shape) == 3 else jax.device_get(RowBatch.of(rows))
        matrix = jax.eval_shape(ops.pack, Matrix.abstract(format, shape))
        return jax.ShapeDtypeStruct((rows, shape[-1]), ops.dtype), matrix, batch

    gated = partial(ops.linear, activation=Activation("silu", gated=True))
    calls: Any = {f"{format} x{rows}": (gated, arguments(rows, (8192, 4096))) for rows in (1, 16, 64, 256, 2048)}
    for rows in (8, 2048):
        calls[f"{format} experts x{rows}"] = ops.grouped_linear, arguments(rows, (8, 2048, 4096))
    if isinstance(ops, GpuOps) and ops.generation.target.native_fp8 and fp8_matmul.can_read(format):
        fp8_ops = Fp8ActivationOps(**vars(ops), fp8_backends=ops.matmul_backends)
        for rows in (64, 128, 2048):
            calls[f"{format} with fp8 activations x{rows}"] = fp8_ops.linear, arguments(rows, (6144, 4096))
        with_bias = *arguments(256, (6144, 4096)), jax.ShapeDtypeStruct((6144,), np.float32)
        calls[f"{format} with fp8 activations, in parts"] = fp8_ops.linear_parts, with_bias
        gated = partial(fp8_ops.linear, activation=Activation("silu", gated=True))
        calls[f"{format} with fp8 activations, gated"] = gated, arguments(2048, (8192, 4096))
    return calls


def bytes_read(model: Model) -> int:
    """The weights that a step of a dense model reads: all but an embedding that is only looked up."""
    embedding = model.decoder.embedding
    return model.weight_bytes - (embedding.nbytes if embedding and not model.config.head.tied else 0)
