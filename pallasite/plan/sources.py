"""Finding a model of which there may be only a config: a built-in size, a folder or a hub id."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pallasite.model.checkpoints.hub import VOCABULARY_FILES
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.random_weights import RandomWeights
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.known_sizes import CONFIGS
from pallasite.runtime.config.options import EngineOptions


def is_built_in(model: str) -> bool:
    return model.lower() in CONFIGS and not Path(model).is_dir()


@contextlib.contextmanager
def found(model: str, revision: str | None = None) -> Iterator[Blueprint]:
    """It fetches no weights, but if they are here, their type counts for more than what the config says."""
    if is_built_in(model):
        if revision:
            raise OptionError(f"revision={revision!r} is for hub ids, but {model} is a built-in size; leave it out")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIGS[model.lower()]))
            yield Blueprint.find(folder, dummy=True)
        return
    try:
        blueprint = Blueprint.find(model, revision, dummy=True)
    except CheckpointError as error:
        sizes = "" if "/" in model or Path(model).exists() else f". The built-in sizes are {', '.join(CONFIGS)}"
        raise CheckpointError(f"{error}{sizes}") from None
    if not blueprint.files.gguf or blueprint.files.gguf.has_weights:
        with contextlib.suppress(CheckpointError):
            blueprint = Blueprint.find(blueprint.files.location)
    yield blueprint


@contextlib.contextmanager
def runnable(blueprint: Blueprint, options: EngineOptions) -> Iterator[tuple[Path, EngineOptions]]:
    """What the engine can open. Missing weights are random; a made-up tokenizer has every id, to sample as slowly."""
    has_tokenizer = any((blueprint.folder / name).exists() for name in VOCABULARY_FILES)
    is_whole = has_tokenizer and not isinstance(blueprint.source, RandomWeights)
    options = replace(options, revision=None, load_format=options.load_format if is_whole else "dummy")
    if has_tokenizer:
        yield blueprint.files.location, options
        return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(blueprint.folder / "config.json", folder)
        vocabulary = {"type": "BPE", "vocab": {str(id): id for id in range(blueprint.config.vocab_size)}, "merges": []}
        Path(folder, "tokenizer.json").write_text(
            json.dumps({"version": "1.0", "added_tokens": [], "model": vocabulary})
        )
        yield Path(folder), options
