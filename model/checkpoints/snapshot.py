"""What a model's folder held when it was opened. A training run may write its next checkpoint there at any time."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from pallasite.model.checkpoints.embedding_config import EMBEDDING_FILES, is_embedding_file
from pallasite.model.checkpoints.hub import NAMED_TEMPLATES, weight_files, weight_names
from pallasite.model.checkpoints.saved import MANIFEST
from pallasite.model.errors import CheckpointError

# Batch jobs store the digest, so neither these names, their order nor the sample's size may change.
DIGESTED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    MANIFEST,  # it has the checksums of a saved model's weights
)
MODEL_FILES = ("config.json", "generation_config.json", MANIFEST)
SAMPLE_BYTES = 4096  # from the middle of each tensor: training changes them all, and reading all takes minutes
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class FolderSnapshot:
    """The small files' contents, and enough about the weights to tell them from others."""

    def __init__(self, folder: Path, weights: bool = True) -> None:
        self._folder = folder
        self._has_safetensors = weights and not (folder / MANIFEST).is_file()
        self._weight_names = weight_names(folder) if self._has_safetensors else []
        try:
            self._versions = self._file_versions()
            self.small_files = {name: (folder / name).read_bytes() for name in self._small_file_names()}
        except OSError as error:
            raise CheckpointError(f"{error.filename} cannot be read ({error.strerror}); mend it") from None

    def take_tokenizer_of(self, other: "FolderSnapshot") -> None:
        own = {name: content for name, content in self.small_files.items() if not _is_tokenizers(name)}
        self.small_files = own | {name: data for name, data in other.small_files.items() if _is_tokenizers(name)}

    def finish_reading(self) -> None:
        """Call it once the weights are loaded, while the system still caches them. The folder is not read again."""
        self._tensor_samples  # noqa: B018  (a cached property)
        now = self._file_versions()
        if changed := [path for path in self._versions | now if self._versions.get(path) != now.get(path)]:
            raise CheckpointError(f"{changed[0]} changed while the model was loading; load it again when it is written")

    @property
    def model_digest(self) -> str:
        """The same for the same model in any folder, however its weights are split into files."""
        digest = self._digest_of(name for name in DIGESTED_FILES if name in self.small_files)
        digest.update(self._tensor_samples)
        return digest.hexdigest()

    @property
    def named_templates_digest(self) -> str:
        """Of every small file that `model_digest` leaves out, so of the embedding settings too."""
        return self._digest_of(sorted(self.small_files.keys() - DIGESTED_FILES)).hexdigest()

    def _digest_of(self, names: Iterable[str]) -> "hashlib._Hash":
        digest = hashlib.sha256()
        for name in names:
            digest.update(name.encode() + hashlib.sha256(self.small_files[name]).digest())
        return digest

    @functools.cached_property
    def _tensor_samples(self) -> bytes:
        paths = weight_files(self._folder) if self._has_safetensors else []
        samples = sorted(pair for path in paths for pair in _sample_tensors(path))
        return b"".join(name.encode() + sample for name, sample in samples)

    def _small_file_names(self) -> list[str]:
        patterns = (*DIGESTED_FILES, NAMED_TEMPLATES, *EMBEDDING_FILES)
        paths = [path for pattern in patterns for path in self._folder.glob(pattern)]
        return [path.relative_to(self._folder).as_posix() for path in paths if path.is_file()]

    def _file_versions(self) -> dict[Path, tuple[int, int]]:
        paths = [self._folder / name for name in (*self._small_file_names(), *self._weight_names)]
        statuses = {path: path.stat() for path in paths if path.is_file()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _is_tokenizers(name: str) -> bool:
    return name not in MODEL_FILES and not is_embedding_file(name)


def _sample_tensors(path: Path) -> list[tuple[str, bytes]]:
    """Each tensor's name, and a digest of its middle."""
    samples = []
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            for name, tensor in json.loads(file.read(min(header_size, MAX_HEADER_BYTES))).items():
                if name != "__metadata__":
                    start, end = tensor["data_offsets"]
                    size = min(SAMPLE_BYTES, end - start)
                    file.seek(8 + header_size + (start + end - size) // 2)
                    samples.append((name, hashlib.sha256(file.read(size)).digest()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is missing, cut short or damaged ({error}); download it again") from None
    return samples
