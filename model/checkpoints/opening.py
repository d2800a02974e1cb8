"""From a model's name to its files, whether they are a Hugging Face folder or GGUF."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pallasite.model.checkpoints.gguf.finding import find_gguf
from pallasite.model.checkpoints.hub import find_folder
from pallasite.model.checkpoints.overrides import NO_OVERRIDES, Overrides
from pallasite.model.checkpoints.saved import Origin
from pallasite.model.checkpoints.snapshot import FolderSnapshot

if TYPE_CHECKING:
    from pallasite.model.checkpoints.gguf.files import GgufFiles


class ModelFiles(NamedTuple):
    location: Path  # the folder, or the first GGUF file
    folder: Path  # that holds config.json
    tokenizer_folder: Path
    snapshot: FolderSnapshot
    origin: Origin
    gguf: "GgufFiles | None"


def open_files(
    model: str | os.PathLike[str], revision: str | None, weights: bool, overrides: Overrides = NO_OVERRIDES
) -> ModelFiles:
    """Without `weights`, none are downloaded."""
    snapshot: FolderSnapshot
    gguf, commit = None, None
    if found := find_gguf(model, revision, overrides.download_dir):
        from pallasite.model.checkpoints.gguf.files import GgufFiles, GgufSnapshot

        gguf = GgufFiles(found, weights)
        location, folder, snapshot = gguf.paths[0], gguf.folder, GgufSnapshot(gguf)
        commit = gguf.commit
    else:
        location = folder = find_folder(model, revision, weights, overrides.download_dir)
        snapshot = FolderSnapshot(folder, weights)
        if not Path(model).expanduser().is_dir():
            commit = folder.name
    tokenizer_folder = overrides.tokenizer_folder(os.fspath(model), folder)
    overrides.apply_to(snapshot, folder, tokenizer_folder)
    origin = Origin(str(model), commit) if commit else Origin(str(location.absolute() if gguf else location.resolve()))
    return ModelFiles(location, folder, tokenizer_folder, snapshot, origin, gguf)
