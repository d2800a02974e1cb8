"""What a checkpoint says about generating from it: its sampling settings and its end tokens."""

from pathlib import Path
from typing import Any

from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import CheckpointError, OptionError, RequestError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.config.sampling_params import MAX_STOPS, NEUTRAL, SamplingParams
from pallasite.runtime.text.tokenizer import Tokenizer


def read_default_settings(folder: Path, options: EngineOptions) -> dict[str, Any]:
    path = folder / "generation_config.json"
    overrides = dict(options.override_generation_config or {})
    stated = (read_json(path) if options.generation_config == "auto" else {}) | overrides
    defaults = {name: neutral if stated.get(name) is None else stated[name] for name, neutral in NEUTRAL.items()}
    try:
        SamplingParams(**dict[str, Any](defaults))
    except RequestError as error:
        if error.param in overrides:
            raise OptionError(f"override_generation_config: {error}") from None
        raise CheckpointError(f"{path}: {error}") from None
    return defaults


def read_end_tokens(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """Those of the first config that names any, and the tokenizer's own."""
    config = read_json(folder / "config.json")
    places = read_json(folder / "generation_config.json"), config, config.get("text_config") or {}
    stated = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), None)
    tokens: list[Any] = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset([token for token in tokens if is_whole(token) and 0 <= token < vocab_size][:MAX_STOPS])
