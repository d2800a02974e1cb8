"""One GGUF model: its config and tokenizer as a Hugging Face folder has them, and its tensors."""

import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pallasite.model.checkpoints.gguf.architectures.architecture import ROTARY_TENSORS
from pallasite.model.checkpoints.gguf.architectures.by_name import ARCHITECTURES
from pallasite.model.checkpoints.gguf.finding import HubFiles, LocalFiles
from pallasite.model.checkpoints.gguf.header import TensorEntry, read_header
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.vocabulary import Vocabulary
from pallasite.model.checkpoints.snapshot import SAMPLE_BYTES, FolderSnapshot
from pallasite.model.checkpoints.stored import Stored
from pallasite.model.errors import CheckpointError
from pallasite.model.formats.gguf_blocks import format_of, matrix_from_blocks
from pallasite.model.formats.matrix import Matrix

NOTABLE_GROWTH = 1.1  # of a type's bytes in memory over those in the file


class GgufFiles:
    """The small files are written to a temporary `folder`, which lasts as long as this object."""

    def __init__(self, found: LocalFiles | HubFiles, weights: bool = True) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pallasite-gguf-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        self.has_weights = weights or not isinstance(found, HubFiles)
        if isinstance(found, HubFiles):
            found = found.download() if weights else found.download_headers(self.folder)
        self.paths, self.commit = found.paths, found.commit
        self.metadata = metadata = _read_parts(self.paths)
        if metadata.architecture not in ARCHITECTURES:
            metadata.refuse("general.architecture", f"Pallasite runs {', '.join(ARCHITECTURES)}")
        if metadata.get("general.type", "model") != "model":
            metadata.refuse("general.type", "name the file of a whole model")
        if not metadata.get("attention.causal", True):
            metadata.refuse("attention.causal", "Pallasite runs only models that predict the next token")
        self._architecture = ARCHITECTURES[metadata.architecture]
        self._config = self._architecture.read_config(metadata)
        files = {"config.json": json.dumps(self._config, indent=2).encode(), **Vocabulary(metadata).files()}
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
        # A model keeps this object for as long as it lives, and the vocabulary's lists are large.
        stable = {key: value for key, value in metadata.values.items() if not key.startswith("split.")}
        self.metadata_digest = hashlib.sha256(json.dumps(stable, sort_keys=True).encode()).digest()
        self.metadata = replace(
            metadata, values={key: stable[key] for key in stable if not key.startswith("tokenizer.")}
        )

    def tensors(self) -> list[Stored]:
        entries = [entry for name, entry in self.metadata.tensors.items() if name not in ROTARY_TENSORS]
        tensors = {entry.name: _stored(entry) for entry in entries if not self._is_in_extra_head(entry.name)}
        for step in self._architecture.steps:
            step(tensors, self._config)
        return [replace(stored, key=self._architecture.transformers_name(name)) for name, stored in tensors.items()]

    def report(self) -> None:
        """Says what is left out, and what takes more room in memory than in the file."""
        if any(map(self._is_in_extra_head, self.metadata.tensors)):
            warnings.warn(f"{self.paths[0]} has a multi-token head, which Pallasite does not load", stacklevel=1)
        in_file, in_memory = Counter[str](), Counter[str]()
        for entry in self.metadata.tensors.values():
            in_file[entry.type] += entry.nbytes
            in_memory[entry.type] += Matrix.abstract(format_of(entry.type), entry.shape).nbytes
        if grown := [type for type in in_file if in_memory[type] > NOTABLE_GROWTH * in_file[type]]:
            before, after = (sum(sizes[type] for type in grown) for sizes in (in_file, in_memory))
            warnings.warn(
                f"{self.paths[0]} has {', '.join(grown)} tensors, which are held exactly but in a wider format: they "
                f"take {after / 1e6:,.1f} MB, {after / before:.1f} times as much as in the file",
                stacklevel=1,
            )

    def _is_in_extra_head(self, name: str) -> bool:
        layer = re.match(r"blk\.(\d{1,9})\.", name)
        return layer is not None and self.metadata.layer_count <= int(layer[1]) < self.metadata.size("block_count")


class GgufSnapshot(FolderSnapshot):
    """Its digest covers the file's own metadata, so it stays the same when a release words config.json differently."""

    def __init__(self, files: GgufFiles) -> None:
        self.files = files
        super().__init__(files.folder, weights=False)
        self._as_written = dict(self.small_files)

    @property
    def model_digest(self) -> str:
        overridden = [name for name, content in self.small_files.items() if content != self._as_written.get(name)]
        digest = self._digest_of(sorted(overridden))
        digest.update(self.files.metadata_digest + self._tensor_samples)
        return digest.hexdigest()

    @functools.cached_property
    def _tensor_samples(self) -> bytes:
        entries = self.files.metadata.tensors if self.files.has_weights else {}
        return b"".join(name.encode() + _sample(entries[name]) for name in sorted(entries))

    def _file_versions(self) -> dict[Path, tuple[int, int]]:
        statuses = {path: path.stat() for path in self.files.paths if path.is_file()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _read_parts(paths: Sequence[Path]) -> Metadata:
    headers = [read_header(path) for path in paths]
    entries = [entry for header in headers for entry in header.tensors]
    metadata = Metadata(paths[0], headers[0].metadata, {entry.name: entry for entry in entries})
    if repeated := [name for name, count in Counter(entry.name for entry in entries).items() if count > 1]:
        raise CheckpointError(f"{paths[0]} holds the tensor {repeated[0]} twice; download it again")
    if metadata.get("split.count", 1) not in (0, len(paths)):
        metadata.refuse("split.count", "keep all its parts together, with names that end as -00001-of-00003.gguf does")
    if metadata.get("split.tensors.count", len(entries)) != len(entries):
        metadata.refuse("split.tensors.count", f"its parts hold {len(entries):,}; download them all again")
    return metadata


def _stored(entry: TensorEntry) -> Stored:
    def read() -> Matrix:
        try:
            if len(entry.shape) > 1 or not format_of(entry.type).is_quantized:
                return matrix_from_blocks(entry.read(), entry.type)
            return Matrix.of(matrix_from_blocks(entry.read()[None], entry.type).dequantize("float32")[0])
        except NotImplementedError:
            raise CheckpointError(
                f"the tensor {entry.name} in {entry.path} has the type {entry.type}, which the gguf package cannot "
                "decode; choose another quantization, such as Q4_K_M"
            ) from None

    return Stored(entry.name, entry.name, entry.shape, format_of(entry.type), read, entry.type)


def _sample(entry: TensorEntry) -> bytes:
    size = min(SAMPLE_BYTES, entry.nbytes)
    middle = entry._replace(start=entry.start + (entry.nbytes - size) // 2, nbytes=size, shape=(size,))
    return hashlib.sha256(middle.read().tobytes()).digest()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that exits must leave its parent's files
        shutil.rmtree(folder, ignore_errors=True)
