"""Listing and reading the tensors in a Hugging Face checkpoint's safetensors files."""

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

    def array(self) -> np.ndarray:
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
                for key in file.keys():  # noqa: SIM118  (it is no dict)
                    header = file.get_slice(key)
                    tensors.append(FileTensor(path, key, header.get_dtype(), tuple(header.get_shape())))
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is missing, cut short or damaged ({error}); download it again") from None
    return tensors
