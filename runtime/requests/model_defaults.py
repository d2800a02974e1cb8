"""What a checkpoint says about generating from it: its sampling settings and its end tokens."""

from pathlib import Path
from typing import Any

from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import CheckpointError, RequestError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.config.sampling_params import MAX_STOPS, NEUTRAL, SamplingParams
from pallasite.runtime.text.tokenizer import Tokenizer


def read_default_settings(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    stated = read_json(path)
    defaults = {name: neutral if stated.get(name) is None else stated[name] for name, neutral in NEUTRAL.items()}
    try:
        SamplingParams(**dict[str, Any](defaults))
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return defaults


def read_end_tokens(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """Those of the first config that names any, and the tokenizer's own."""
    config = read_json(folder / "config.json")
    places = read_json(folder / "generation_config.json"), config, config.get("text_config") or {}
    stated = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), None)
    tokens: list[Any] = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset([token for token in tokens if is_whole(token) and 0 <= token < vocab_size][:MAX_STOPS])
