"""What a caller changes about a checkpoint as it is opened: its tokenizer, its config, and where it is cached."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.model.checkpoints.hub import find_tokenizer_folder
from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.checkpoints.snapshot import FolderSnapshot


@dataclass(frozen=True)
class Overrides:
    tokenizer: str | None = None  # a hub id or a folder
    tokenizer_revision: str | None = None
    config: Mapping[str, Any] | None = None  # settings of config.json
    download_dir: str | None = None
    for_pooling: bool = False  # it is loaded to embed, so it may lack a head

    def tokenizer_folder(self, model: str, model_folder: Path) -> Path:
        if self.tokenizer in (None, model) and not self.tokenizer_revision:
            return model_folder
        return find_tokenizer_folder(self.tokenizer or model, self.tokenizer_revision, self.download_dir)

    def read_config(self, folder: Path) -> dict[str, Any]:
        return _overridden(read_json(folder / "config.json"), self.config or {})

    def apply_to(self, snapshot: FolderSnapshot, folder: Path, tokenizer_folder: Path) -> None:
        """Gives it the files that are in effect, so that a saved model has them and a batch job can tell them apart."""
        if tokenizer_folder != folder:
            snapshot.take_tokenizer_of(FolderSnapshot(tokenizer_folder, weights=False))
        if self.config:
            snapshot.small_files["config.json"] = json.dumps(self.read_config(folder), indent=2).encode()


NO_OVERRIDES = Overrides()


def _overridden(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change also reaches the places where some checkpoints keep the same setting, and which would win over it."""
    result = values | dict(changes)
    if isinstance(text_config := values.get("text_config"), dict) and changes:
        outer = {name: changes[name] for name in changes.keys() - {"text_config", "model_type", "architectures"}}
        result["text_config"] = _overridden(text_config, dict(sorted(outer.items())) | changes.get("text_config", {}))
    if "rope_parameters" in changes and "rope_scaling" not in changes:
        result.pop("rope_scaling", None)
    elif "rope_theta" in changes and isinstance(rope := result.get("rope_parameters"), dict):
        theta = {"rope_theta": changes["rope_theta"]}
        full = rope.get("full_attention")
        result["rope_parameters"] = rope | ({"full_attention": full | theta} if isinstance(full, dict) else theta)
    return result
