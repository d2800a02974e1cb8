"""Writing a model as the safetensors, config and tokenizer that transformers opens."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pallasite.model.adapters.adapter import LoRAAdapter, fuse
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.reading import read_adapter
from pallasite.model.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint
from pallasite.model.checkpoints.exported_config import exported_config
from pallasite.model.checkpoints.exported_tensors import as_published
from pallasite.model.checkpoints.hub import SHARD_INDEX, SINGLE_FILE, SMALL_FILES
from pallasite.model.checkpoints.loading import Blueprint, Progress
from pallasite.model.checkpoints.random_weights import RandomWeights
from pallasite.model.checkpoints.stored_layout import tensor_axes
from pallasite.model.errors import OptionError
from pallasite.model.families.family import Family
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import FLOAT_FORMATS
from pallasite.model.loaded import Model
from pallasite.model.weights import Name

SHARD_BYTES = 2 << 30  # a shard is held in memory until it is written
SHARD_NAME = re.compile(r"model(-\d+-of-\d+)?\.safetensors")

Tensors = Iterable[tuple[str, np.ndarray]]


def export(
    blueprint: Blueprint,
    model: Model | None,
    folder: str | os.PathLike[str],
    adapter: LoRAAdapter | str | os.PathLike[str] | None = None,
    dtype: str = "auto",
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """The weights are `model`'s as they are now; with no model, they are read from the checkpoint one at a time."""
    if dtype not in ("auto", *FLOAT_FORMATS):
        raise OptionError(f"dtype is {dtype!r}, but must be auto or one of {', '.join(FLOAT_FORMATS)}", param="dtype")
    if isinstance(blueprint.source, RandomWeights):
        raise OptionError("this model's weights are random; load it without load_format='dummy' to export it")
    target = _checked_destination(folder, blueprint, overwrite)
    base = AdapterBase.of(blueprint)
    adapter = _checked_adapter(adapter, base)
    axes = tensor_axes(blueprint.config)
    if model is None and isinstance(blueprint.source, Checkpoint):
        blueprint.source.check_all_read(axes, len(blueprint.config.layers))

    def read(name: Name) -> Matrix:
        name = name if name in axes else EMBEDDING  # a tied head, which the adapter parts from it
        tensor = model.plain(name) if model else blueprint.source.read(name, *axes[name].sizes)
        return tensor if isinstance(tensor, Matrix) else Matrix.of(tensor)

    if dtype == "auto":  # the smallest that loses nothing
        dtype = "float32" if adapter.terms else _own_dtype(blueprint, model)
    is_tied = blueprint.config.head.tied and HEAD not in adapter.terms
    files = blueprint.files_to_save
    files["config.json"] = exported_config(files["config.json"], blueprint, is_tied and blueprint.has_head, dtype)
    written = axes if is_tied else axes | {HEAD: axes[EMBEDDING]}

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for done, (name, own_axes) in enumerate(written.items()):
            progress(done, len(written))
            weights = _in_floats(read(name))
            if terms := adapter.terms.get(name):
                term = fuse(terms, outputs=weights.shape[-2])
                weights = weights.astype(np.float32) + term.b @ term.a
            for key, tensor in as_published(name, own_axes, weights, base.family, blueprint.config).items():
                yield key, _converted(key, tensor, dtype, is_vector=own_axes.inputs is None)

    def write(new: Path) -> None:
        for name, content in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_bytes(content)
        _write_shards(new, chain(tensors(), _skipped_parts(blueprint, base.family)))
        if model is None:
            blueprint.snapshot.finish_reading()

    _write_whole(target, write)


def _checked_adapter(adapter: Any, base: AdapterBase) -> LoRAAdapter:
    if adapter is None:
        return LoRAAdapter({})
    if isinstance(adapter, str | os.PathLike):
        return read_adapter(adapter, base)
    if not isinstance(adapter, LoRAAdapter):
        raise OptionError(f"adapter is {adapter!r}, but must be a folder, a hub id or a LoRAAdapter", param="adapter")
    base.check(adapter)
    return adapter


def _own_dtype(blueprint: Blueprint, model: Model | None) -> str:
    source = blueprint.source
    is_stored_quantized = isinstance(source, Checkpoint) and any(stored.is_quantized for stored in source.tensors)
    if is_stored_quantized or blueprint.quantization or (model and model.formats.quantization):
        return "float32"
    return model.formats.dtype if model else blueprint.stored_dtype


def _in_floats(matrix: Matrix) -> np.ndarray:
    return np.asarray(matrix.dequantize(jnp.float32) if matrix.format.is_quantized else matrix.values)


def _converted(key: str, tensor: np.ndarray, dtype: str, is_vector: bool) -> np.ndarray:
    """Vectors take no room, so they stay in float32 wherever rounding would change them."""
    with np.errstate(over="ignore"):
        converted = tensor.astype(jnp.dtype(dtype), copy=False)
    if is_vector and not np.array_equal(converted.astype(np.float32), tensor.astype(np.float32)):
        converted = tensor.astype(np.float32)
    if converted.dtype == np.float16 and np.isinf(converted).any():
        raise OptionError(f"{key} has weights too large for float16; export it in bfloat16 or float32", param="dtype")
    return np.ascontiguousarray(converted)


def _skipped_parts(blueprint: Blueprint, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    """What Pallasite never loads, such as a vision tower, is copied from the checkpoint."""
    stored_tensors = blueprint.source.tensors if isinstance(blueprint.source, Checkpoint) else ()
    for part, pieces in family.skipped_parts.items():
        marks = [piece.format(len(blueprint.config.layers)) for piece in pieces]
        found = [stored for stored in stored_tensors if any(mark in stored.key for mark in marks)]
        if not stored_tensors or any(stored.format is None for stored in found):
            warnings.warn(f"the export lacks any {part} that {blueprint.origin.model} has", stacklevel=1)
            continue
        for stored in found:
            yield stored.key, np.ascontiguousarray(_in_floats(stored.read()))


def _write_shards(folder: Path, tensors: Tensors) -> None:
    keys_of_shards: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(tensors):
        save_file(shard, folder / str(len(keys_of_shards)), metadata={"format": "pt"})
        keys_of_shards.append(list(shard))
        total_bytes += _bytes_of(shard)
        shard.clear()
    count = len(keys_of_shards)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    for index, name in enumerate(names if count > 1 else [SINGLE_FILE]):
        (folder / str(index)).rename(folder / name)
        (folder / name).chmod((folder / "config.json").stat().st_mode)  # safetensors lets only the owner read
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, keys_of_shards, strict=True) for key in keys}
        index_file = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / SHARD_INDEX).write_text(json.dumps(index_file, indent=2))


def _in_shards(tensors: Tensors) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for key, tensor in tensors:
        if shard and _bytes_of(shard) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[key] = tensor
    yield shard


def _bytes_of(shard: Mapping[str, np.ndarray]) -> int:
    return sum(tensor.nbytes for tensor in shard.values())


def _checked_destination(folder: Any, blueprint: Blueprint, overwrite: bool) -> Path:
    """Only a folder that holds a model's files and nothing else is ever replaced."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OptionError(f"the folder to export to is {folder!r}, but must be a path")
    target = Path(folder).expanduser().resolve()
    if target == blueprint.folder.resolve():
        raise OptionError(f"{folder} is the model's own folder; name a new one")
    if target.exists() and not target.is_dir():
        raise OptionError(f"{folder} is a file; name a new folder")
    names = [path.relative_to(target).as_posix() for path in target.rglob("*") if not path.is_dir()]
    if names and not (target / "config.json").exists():
        raise OptionError(f"{folder} exists and is not an exported model, so it is never replaced; name a new folder")
    for name in names:
        if not SHARD_NAME.fullmatch(name) and not any(fnmatch(name, pattern) for pattern in SMALL_FILES):
            raise OptionError(f"{folder} holds {name}, which no export wrote and would be lost; name a new folder")
    if names and not overwrite:
        raise OptionError(f"{folder} already holds a model; name a new folder, or ask to overwrite it")
    return target


def _write_whole(target: Path, write: Callable[[Path], None]) -> None:
    """The folder is written beside its place and then renamed, so it appears whole or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.unfinished-", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            write(new)
            try:
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except (OSError, SafetensorError) as error:
        raise OptionError(f"{target} could not be written ({error}); make room, or name another folder") from None
