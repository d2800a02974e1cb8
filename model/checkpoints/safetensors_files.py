"""Listing and reading the tensors in a Hugging Face checkpoint's safetensors files."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from pallasite.model.checkpoints.hub import weight_files
from pallasite.model.checkpoints.stored import Stored
from pallasite.model.errors import CheckpointError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import BFLOAT16, FLOAT16, FLOAT32

FLOAT_TYPES = {"F32": FLOAT32, "BF16": BFLOAT16, "F16": FLOAT16}


class FileTensor(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int | None = None  # in the file, of 8-bit floats, which safetensors cannot give to NumPy

    def array(self) -> np.ndarray:
        """8-bit floats come as their bytes."""
        if self.start is not None:
            return np.fromfile(self.path, np.uint8, math.prod(self.shape), offset=self.start).reshape(self.shape)
        # Read, not mapped: mapped pages would count against the process until the file closed.
        with safe_open(self.path, "numpy", backend="pread") as file:
            return file.get_tensor(self.key)

    def rows(self, rows: slice) -> np.ndarray:
        with safe_open(self.path, "numpy") as file:
            return file.get_slice(self.key)[rows]

    def as_stored(self) -> Stored:
        format = FLOAT_TYPES.get(self.dtype)
        return Stored(self.key, self.key, self.shape, format, lambda: Matrix.of(self.array()), self.dtype, self.rows)


def list_tensors(folder: Path) -> list[FileTensor]:
    tensors = []
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                starts: dict[str, int] = {}
                for key in file.keys():  # noqa: SIM118  (it is no dict)
                    header = file.get_slice(key)
                    tensor = FileTensor(path, key, header.get_dtype(), tuple(header.get_shape()))
                    if tensor.dtype.startswith("F8_"):
                        starts = starts or _starts(path)
                        tensor = tensor._replace(start=starts[key])
                    tensors.append(tensor)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is missing, cut short or damaged ({error}); download it again") from None
    return tensors


def _starts(path: Path) -> dict[str, int]:
    """Call it only on a file whose header safetensors has checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: file.tell() + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}
