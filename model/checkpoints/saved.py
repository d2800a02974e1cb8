"""Pallasite's own model folders: orbax checkpoints in the plain layout, beside the original's small files."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallasite.model.checkpoints.hub import VOCABULARY_FILES
from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.checkpoints.kept_formats import Layouts, Run, matrix_axes
from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.formats.catalog import format_named
from pallasite.model.formats.matrix import Matrix, MixedMatrix, Part
from pallasite.model.weights import Name, WeightFormats

MANIFEST, WEIGHTS = "pallasite.json", "weights"
FORMAT_VERSION = 2  # which added other tools' formats, and matrices in parts
FIXED_FILES = ("config.json", *VOCABULARY_FILES)  # the weights fit only these; other small files may be edited


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model comes from."""

    model: str
    revision: str | None = None
    layers: tuple[int, ...] | None = None  # those of its layers that are left, if it was pruned in any way


def with_layers(config: ModelConfig, kept: Sequence[int] | None) -> ModelConfig:
    return config if kept is None else replace(config, layers=tuple(config.layers[layer] for layer in kept))


def is_saved(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / WEIGHTS / "embedding").is_dir()


class SavedModel:
    """Holds one layer's checkpoint at a time, and checks its files before reading it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not (folder / MANIFEST).is_file():
            raise self._damaged(MANIFEST, "is missing")
        manifest = read_json(folder / MANIFEST)
        if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder / MANIFEST} has format version {version}, but this release reads up to {FORMAT_VERSION}; "
                "upgrade Pallasite"
            )
        if manifest.pop("checksum", None) != _json_checksum(manifest):
            raise self._damaged(MANIFEST, "does not match its checksum")
        origin = manifest["origin"]
        self.origin = Origin(origin["model"], origin["revision"], origin["layers"] and tuple(origin["layers"]))
        self.formats = WeightFormats(manifest["dtype"], manifest["quantization"])
        self._files: dict[str, int | None] = manifest["files"]
        self._tensors: dict[str, dict[str, Any]] = manifest["tensors"]
        self._open: tuple[str, dict[str, np.ndarray]] = "", {}
        for name in self._files:
            if not (folder / name).is_file():
                raise self._damaged(name, "is missing")
        self._verify(FIXED_FILES)

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        part, key = _place(name)
        described = self._tensors.get(f"{part}/{key}")
        if described is None:
            raise CheckpointError(f"{self._folder} lacks the tensor {part}/{key}, which its config.json calls for")
        first_array = f"{key}.0.codes" if "parts" in described else f"{key}.codes"
        if self._open[0] != part or first_array not in self._open[1]:
            self._open = part, self._restore(part)
        return self._take(key, described)

    def layouts(self, config: ModelConfig) -> Layouts:
        """Only a model that came from another tool's files has any."""
        formats = {described["format"] for described in self._tensors.values() if len(described["shape"]) > 1}
        if self.formats.quantization or formats <= {self.formats.dtype}:
            return {}
        layouts = {}
        for name in matrix_axes(config):
            with contextlib.suppress(KeyError):  # reading the tensor will say what is wrong
                described = self._tensors["/".join(_place(name))]
                parts = described.get("parts", [described])
                layouts[name] = tuple(Run(format_named(part["format"]), part["shape"][-2]) for part in parts)
        return layouts

    def _take(self, key: str, described: dict[str, Any]) -> Matrix:
        """Moves one matrix out of the open checkpoint."""
        checkpoint, arrays = self._open
        if "parts" in described:
            keys = {f"{key}.{index}": part for index, part in enumerate(described["parts"])}
            parts = [Part(self._take(key, part), arrays.pop(f"{key}.order", None)) for key, part in keys.items()]
            return MixedMatrix.of_parts(parts)
        try:
            format = format_named(described["format"])
        except KeyError:
            raise CheckpointError(
                f"{self._folder} holds {checkpoint}/{key} in {described['format']}, which this release cannot read; "
                "upgrade Pallasite"
            ) from None
        row_length = described["shape"][-1]
        own = {array: arrays.pop(f"{key}.{array}") for array in format.row_arrays(row_length)}
        return Matrix.from_arrays(own, format, row_length)

    def _restore(self, part: str) -> dict[str, np.ndarray]:
        import orbax.checkpoint as ocp

        self._verify((f"{WEIGHTS}/{part}/",))
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore((self._folder / WEIGHTS / part).resolve(), args=ocp.args.PyTreeRestore())
        return {key: np.asarray(array) for key, array in arrays.items()}

    def _verify(self, prefixes: tuple[str, ...]) -> None:
        for name, checksum in self._files.items():
            try:
                if name.startswith(prefixes) and checksum != _file_checksum(self._folder / name):
                    raise self._damaged(name, "does not match its checksum")
            except OSError as error:
                raise self._damaged(name, f"cannot be read ({error.strerror})") from None

    def _damaged(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._folder / name} {problem}; copy the saved model again, or make it anew")


def check_destination(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Called before any long work as well, so that none is lost."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OptionError(f"the folder to save in is {folder!r}, but must be a path")
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        if not (target / MANIFEST).is_file():
            raise OptionError(f"{folder} exists and is not a saved model, so it is never replaced; name a new folder")
        if not overwrite:
            raise OptionError(f"{folder} already holds a saved model; name a new folder, or ask to overwrite it")
    parent = next(parent for parent in target.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise OptionError(f"{folder} cannot be made, since {parent} is not a writable folder; name another")
    return target


def save(
    folder: str | os.PathLike[str],
    names: Sequence[Name],
    read: Callable[[Name], Any],
    formats: WeightFormats,
    origin: Origin,
    small_files: Mapping[str, bytes],
    *,
    overwrite: bool = False,
) -> None:
    """The folder is written beside its place and then renamed, so it appears whole or not at all."""
    target = check_destination(folder, overwrite)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.unfinished-", dir=target.parent) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            for name, content in small_files.items():
                (new / name).parent.mkdir(exist_ok=True)
                (new / name).write_bytes(content)
            described = _write_weights(new / WEIGHTS, names, read)
            _write_manifest(new, {**asdict(formats), "origin": asdict(origin), "tensors": described})
            _put_in_place(new, check_destination(folder, overwrite), Path(scratch, "old"))
    except OSError as error:
        raise OptionError(f"{folder} could not be written ({error}); make room, or name another folder") from None


def _write_weights(root: Path, names: Sequence[Name], read: Callable[[Name], Any]) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    described = {}
    for part in dict.fromkeys(_place(name)[0] for name in names):
        arrays: dict[str, np.ndarray] = {}
        for name in (name for name in names if _place(name)[0] == part):
            tensor, key = read(name), _place(name)[1]
            matrix = tensor if isinstance(tensor, Matrix) else Matrix.of(tensor)
            described[f"{part}/{key}"] = _describe(matrix)
            arrays |= {own_key: np.ascontiguousarray(array) for own_key, array in _arrays_by_key(key, matrix).items()}
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(root / part, args=ocp.args.PyTreeSave(arrays))
        except ValueError as error:  # how tensorstore reports a full disk
            raise OSError(str(error).partition(" [")[0]) from error
    for marker in root.glob("*/commit_success.txt"):
        marker.write_text("")  # it names the temporary folder, which is nobody else's business
    return described


def _describe(matrix: Matrix) -> dict[str, Any]:
    described: dict[str, Any] = {"format": matrix.format.name, "shape": list(matrix.shape)}
    if isinstance(matrix, MixedMatrix):
        described["parts"] = [_describe(part.matrix) for part in matrix.parts]
    return described


def _arrays_by_key(key: str, matrix: Matrix) -> dict[str, Any]:
    if not isinstance(matrix, MixedMatrix):
        return {f"{key}.{name}": array for name, array in matrix.arrays.items()}
    arrays: dict[str, Any] = {}
    for index, part in enumerate(matrix.parts):
        arrays |= _arrays_by_key(f"{key}.{index}", part.matrix)
        if part.order is not None:
            arrays[f"{key}.{index}.order"] = part.order
    return arrays


def _write_manifest(folder: Path, content: dict[str, Any]) -> None:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    fixed = (*FIXED_FILES, f"{WEIGHTS}/")
    files = {name: _file_checksum(folder / name) if name.startswith(fixed) else None for name in names}
    manifest = {"format_version": FORMAT_VERSION, **content, "files": files}
    (folder / MANIFEST).write_text(json.dumps({**manifest, "checksum": _json_checksum(manifest)}, indent=1) + "\n")
    for name in (*names, MANIFEST):  # a rename may otherwise reach the disk before the contents do
        with (folder / name).open("rb+") as file:
            os.fsync(file)


def _put_in_place(new: Path, target: Path, old: Path) -> None:
    try:
        if (target / MANIFEST).exists():
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    own = jax.process_index()  # each host reads its own layers, so none may wait for the others
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _place(name: Name) -> tuple[str, str]:
    """The checkpoint that holds a tensor, and its key there."""
    return name.block if name.layer is None else f"layer{name.layer}", f"{name.block}.{name.part}"


def _json_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
