"""Reading tensors from a Hugging Face checkpoint's safetensors files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from pallasite.model.checkpoints.hub import weight_files
from pallasite.model.checkpoints.unread import report_unread
from pallasite.model.errors import CheckpointError
from pallasite.model.families.family import Family
from pallasite.model.formats.matrix import Matrix
from pallasite.model.weights import Name

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
EMBEDDING, HEAD = Name("embedding", None), Name("head", None)
COMPARED_ROWS = 1024  # at a time, so that comparing two tables holds neither


class Stored(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    def __init__(self, folder: Path, family: Family, tied: bool) -> None:
        """`tied` is what config.json says of the embedding and the head."""
        self._folder, self._family = folder, family
        self._tensors: dict[str, Stored] = {}  # by the name that the family knows
        self._everything: list[Stored] = []  # also a tensor whose name a later file has again
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118  (it is no dict)
                        header = file.get_slice(key)
                        stored = Stored(path, key, header.get_dtype(), tuple(header.get_shape()))
                        self._tensors[family.usual_name(key)] = stored
                        self._everything.append(stored)
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is missing, cut short or damaged ({error}); download it again") from None
        # As in transformers, either of a tied pair stands for both, and a pair that differs is not tied after all.
        tables = [table for name in (EMBEDDING, HEAD) if (table := self._find(self._keys(name)[0]))]
        self.tied = tied and (len(tables) < 2 or _are_equal(*tables))
        self._tied_tables = tables if self.tied else []

    @property
    def dtype(self) -> str:
        """The type that the layers' matrices are stored in."""
        return FLOAT_TYPES[self._parts(Name("qkv", 0))[0].dtype]

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        if name.experts and inputs:
            return Matrix.of(self._experts(name, (name.experts, sum(outputs), inputs), outputs))
        tensor = self._joined(name, outputs, inputs)
        if self._family.norm_offset and name.block.endswith("norm"):
            tensor = tensor.astype(np.float32) + self._family.norm_offset
        return Matrix.of(tensor)

    def check_all_read(self, names: Iterable[Name], layer_count: int) -> None:
        """`names` are all that the model has. No other stored tensor is passed over in silence."""
        read = {*self._tied_tables, *(stored for name in names for stored in self._sources(name))}
        unread = {stored.key: stored for stored in self._everything if stored not in read}

        def is_zero(key: str) -> bool:
            return unread[key].dtype in FLOAT_TYPES and not _load(unread[key], unread[key].shape).any()

        report_unread(self._folder, self._family, layer_count, {stored.key for stored in read}, list(unread), is_zero)

    def _sources(self, name: Name) -> list[Stored]:
        """Every stored tensor that `read` uses for this name."""
        if name.experts and (stacked := self._stacked(name)):
            return [stacked]
        return [stored for expert in range(name.experts or 1) for stored in self._parts(name, expert)]

    def _stacked(self, name: Name) -> Stored | None:
        return self._find(self._family.stacked_experts[name.block].format(name.layer))

    def _experts(self, name: Name, shape: tuple[int, int, int], outputs: tuple[int, ...]) -> np.ndarray:
        if stacked := self._stacked(name):
            return _load(stacked, shape)
        stack = np.empty(shape, FLOAT_TYPES[self._parts(name)[0].dtype])
        for expert in range(len(stack)):
            stack[expert] = self._joined(name, outputs, shape[2], expert)
        return stack

    def _joined(self, name: Name, outputs: tuple[int, ...], inputs: int | None, expert: int = 0) -> np.ndarray:
        stored = self._parts(name, expert)
        sizes = outputs if len(stored) == len(outputs) else (sum(outputs),)
        transposed = self._family.transposed_layers and name.layer is not None
        parts = []
        for part, size in zip(stored, sizes, strict=True):
            shape = (size,) if inputs is None else (size, inputs)
            parts.append(_load(part, shape[::-1]).T if transposed else _load(part, shape))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _parts(self, name: Name, expert: int = 0) -> list[Stored]:
        if name == EMBEDDING and self._tied_tables:
            return self._tied_tables[:1]
        parts = []
        for key in self._keys(name, expert):
            if not (stored := self._find(key)):
                names = " or ".join(dict.fromkeys([key, self._family.other_name(key)]))
                raise CheckpointError(f"{self._folder} lacks the tensor {names}, which its config.json calls for")
            parts.append(stored)
        return parts

    def _keys(self, name: Name, expert: int = 0) -> list[str]:
        modules = self._family.modules[name.block]
        return [f"{module.format(name.layer, expert=expert)}.{name.part}" for module in modules]

    def _find(self, unprefixed: str) -> Stored | None:
        stored = next(filter(None, (self._tensors.get(prefix + unprefixed) for prefix in self._family.prefixes)), None)
        if stored and stored.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"the tensor {stored.key} is stored as {stored.dtype}; use a checkpoint in float32, bfloat16 or float16"
            )
        return stored


def _load(stored: Stored, shape: tuple[int, ...]) -> np.ndarray:
    if stored.shape != shape:
        raise CheckpointError(
            f"the tensor {stored.key} has the shape {stored.shape}, but config.json calls for {shape}"
        )
    # Read, not mapped: mapped pages would count against the process until the file closed.
    with safe_open(stored.path, "numpy", backend="pread") as file:
        return file.get_tensor(stored.key)


def _are_equal(first: Stored, second: Stored) -> bool:
    """Every row counts: a fine-tune may have trained only those of its new tokens."""
    if first.shape != second.shape or not first.shape:
        return False
    for start in range(0, first.shape[0], COMPARED_ROWS):
        rows = slice(start, min(start + COMPARED_ROWS, first.shape[0]))
        ours, theirs = _load_rows(first, rows), _load_rows(second, rows)
        # Comparing bytes is far quicker than comparing bfloat16 values.
        same_bytes = first.dtype == second.dtype and ours.tobytes() == theirs.tobytes()
        if not same_bytes and not np.array_equal(ours.astype(np.float32), theirs.astype(np.float32)):
            return False
    return True


def _load_rows(stored: Stored, rows: slice) -> np.ndarray:
    with safe_open(stored.path, "numpy") as file:
        return file.get_slice(stored.key)[rows]
