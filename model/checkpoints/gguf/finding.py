"""From a model's name to its GGUF files: on disk, in the local Hugging Face cache, or on the hub."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pallasite.model.checkpoints.hub import explained_failures
from pallasite.model.checkpoints.saved import is_saved
from pallasite.model.errors import CheckpointError

DEFAULT_TAG = "Q4_K_M"  # llama.cpp's too
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
SIDE_FILES = re.compile(r"mmproj|imatrix|(^|/)(mtp-|\._)", re.IGNORECASE)  # they lie beside models, but are none
HEADER_SAMPLE_BYTES = 2**25  # twice the header of the largest vocabulary in use


class LocalFiles(NamedTuple):
    paths: list[Path]  # in the order of the parts
    commit: str | None = None  # if they come from the hub


class HubFiles(NamedTuple):
    """Files that have been chosen in a repository, but not fetched."""

    repo: str
    revision: str | None  # as it was asked for, so that the cache notes which commit that is
    commit: str
    sizes: dict[str, int]  # by name, in the order of the parts
    cache_dir: str | None

    def download(self) -> LocalFiles:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in self.sizes]
        with explained_failures(self.repo, self.revision):
            folder = snapshot_download(
                self.repo, revision=self.revision, cache_dir=self.cache_dir, allow_patterns=patterns
            )
        return LocalFiles([Path(folder, name) for name in self.sizes], Path(folder).name)

    def download_headers(self, folder: Path) -> LocalFiles:
        """Each copy has its file's length, but a hole where most of the weights would be."""
        from huggingface_hub import HfFileSystem

        paths = [folder / Path(name).name for name in self.sizes]
        for path, (name, size) in zip(paths, self.sizes.items(), strict=True):
            with explained_failures(self.repo, self.commit), path.open("wb") as file:
                file.write(HfFileSystem().cat_file(f"{self.repo}@{self.commit}/{name}", 0, HEADER_SAMPLE_BYTES))
                file.truncate(size)
        return LocalFiles(paths, self.commit)


def find_gguf(
    model: str | os.PathLike[str], revision: str | None, cache_dir: str | None
) -> LocalFiles | HubFiles | None:
    """None if the name is not that of a GGUF model."""
    name, tag = os.fspath(model), None
    if ":" in name and not os.path.exists(os.path.expanduser(name)) and "://" not in name:
        name, _, tag = name.rpartition(":")
    path = Path(name).expanduser()
    if not os.path.exists(path):
        if path.suffix.lower() == ".gguf":
            raise CheckpointError(f"{path} does not exist; name a file, or one on the hub as 'owner/repo:{path.name}'")
        return (
            _in_repository(name, tag, revision, cache_dir) if tag is not None or name.lower().endswith("gguf") else None
        )
    paths = _in_folder(path, tag) if path.is_dir() else _with_other_parts(path)
    if paths and revision:
        raise CheckpointError(f"revision={revision!r} is for hub ids, but {path} is on this machine; leave it out")
    return LocalFiles(paths) if paths else None


def _in_folder(folder: Path, tag: str | None) -> list[Path] | None:
    if tag is None and (any(folder.glob("*.safetensors*")) or is_saved(folder) or not any(folder.glob("*.gguf"))):
        return None
    return [folder / name for name in _choose(str(folder), _gguf_names(folder), tag)]


def _with_other_parts(path: Path) -> list[Path] | None:
    if path.suffix.lower() == ".gguf":
        return [path.with_name(name) for name in _part_names(path.name)]
    if not path.is_file() or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:  # Ollama's files have no suffix
        return [path] if file.read(4) == b"GGUF" else None


def _in_repository(
    repo: str, tag: str | None, revision: str | None, cache_dir: str | None
) -> LocalFiles | HubFiles | None:
    from huggingface_hub import HfApi

    if folder := _cached_snapshot(repo, revision, cache_dir):
        if tag is None and any(folder.glob("*.safetensors")):
            return None
        cached = _matching(_first_parts(_gguf_names(folder)), tag or DEFAULT_TAG)
        paths = [folder / name for first in cached for name in _part_names(first)]
        if len(cached) == 1 and all(path.exists() for path in paths):
            return LocalFiles(paths, folder.name)
    with explained_failures(repo, revision):
        listing = HfApi().model_info(repo, revision=revision, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
    if tag is None and any(name.endswith(".safetensors") for name in sizes):
        return None
    names = _choose(repo, sizes, tag)
    if missing := [name for name in names if name not in sizes]:
        raise CheckpointError(f"{repo} lacks the part {missing[0]}; choose another quantization")
    return HubFiles(repo, revision, str(listing.sha), {name: sizes[name] for name in names}, cache_dir)


def _cached_snapshot(repo: str, revision: str | None, cache_dir: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(repo, revision=revision, cache_dir=cache_dir, allow_patterns=[], local_files_only=True)
        )
    except (OSError, ValueError):
        return None


def _gguf_names(folder: Path) -> list[str]:
    """Large quantizations are kept in a folder each."""
    return [path.relative_to(folder).as_posix() for pattern in ("*.gguf", "*/*.gguf") for path in folder.glob(pattern)]


def _choose(place: str, names: Collection[str], tag: str | None) -> list[str]:
    models = _first_parts(names)
    chosen = models if tag is None and len(models) == 1 else _matching(models, tag or DEFAULT_TAG)
    if len(chosen) == 1:
        return _part_names(chosen[0])
    if not models:
        raise CheckpointError(f"{place} holds no GGUF model; check the name")
    raise CheckpointError(
        f"{place} has {'several GGUF files' if chosen else 'no GGUF file'} for {tag or DEFAULT_TAG}; "
        f"after a colon, name one of {', '.join(chosen or models)}, or the end of its name"
    )


def _first_parts(names: Collection[str]) -> list[str]:
    models = (name for name in names if name.lower().endswith(".gguf") and not SIDE_FILES.search(name))
    return sorted({_part_names(name)[0] for name in models})


def _matching(models: list[str], tag: str) -> list[str]:
    ending = re.escape(_stem(tag))
    # Repositories offer both "UD-Q4_K_M" and "Q4_K_M", and the shorter tag means the plain one.
    for before in ("^", "(?<!-UD)[-./]", "[-._]"):
        if found := [name for name in models if re.search(f"{before}{ending}$", _stem(name), re.IGNORECASE)]:
            return found
    return []


def _stem(name: str) -> str:
    return PART.sub("", name).removesuffix(".gguf")


def _part_names(name: str) -> list[str]:
    """From the name of any part of a split file."""
    count = int(found[1]) if (found := PART.search(name)) else 0
    return [PART.sub(f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)] or [name]
