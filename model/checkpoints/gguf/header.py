"""The metadata and the list of tensors at the start of one GGUF file.

The gguf package reads them. Its reader believes every count, and makes several arrays for each token of a vocabulary,
which takes many seconds, so a few of its steps are replaced here. No other module touches its private names.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from pallasite.model.errors import CheckpointError

MAX_HEADER_BYTES = 2**26  # four times that of the largest vocabulary in use
MAX_ENTRIES = 2**16  # of metadata, and of tensors
MAX_ARRAY_ITEMS = 2**22
MAX_DIMENSIONS = 4
STRING_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    path: Path
    name: str
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    start: int
    nbytes: int

    def read(self) -> np.ndarray:
        """The bytes of each row. They are read, not mapped: mapped pages would count against the process."""
        try:
            return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start).reshape(*self.shape[:-1], -1)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"the tensor {self.name} cannot be read from {self.path} ({error})") from None


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorEntry]


def read_header(path: Path) -> Header:
    try:
        reader = _Reader(path)
        if reader.byte_order != "I":
            raise CheckpointError(f"{path} is for big-endian machines; download the usual, little-endian file")
        fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
        metadata = {field.name: _contents(field) for field in fields}
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}); check its name, or download it") from None
    except (ValueError, KeyError, struct.error) as error:
        raise CheckpointError(
            f"{path} is no GGUF file, or is cut short or damaged ({error}); download it again"
        ) from None
    return Header(metadata, [_entry(path, field, reader.data_start, len(reader.data)) for field in reader.listed])


class _Reader(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        end = int(offset) + ordered.itemsize * int(count)
        if end > min(len(self.data), MAX_HEADER_BYTES):
            raise ValueError(f"its header claims to reach byte {end:,}, in a file of {len(self.data):,}")
        return np.frombuffer(self.data, ordered, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, MAX_ENTRIES, "metadata entries"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, MAX_ENTRIES, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.data_start, self.listed = int(start_offs), fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array becomes a single part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = _at_most(self._get(orig_offs + 4, np.uint64)[0], MAX_ARRAY_ITEMS, "items in an array")
        start = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _strings(self, position: int, count: int) -> tuple[np.ndarray, int]:
        header, strings = self.data.data[:MAX_HEADER_BYTES], []
        for _ in range(count):
            start = position + STRING_LENGTH.size
            position = start + STRING_LENGTH.unpack_from(header, position)[0]
            if position > len(header):
                raise ValueError(f"its header claims to reach byte {position:,}, in a file of {len(self.data):,}")
            strings.append(str(header[start:position], errors="replace"))
        return np.array(strings, object), position


def _at_most(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {things}")
    return int(count)


def _contents(field: ReaderField) -> Any:
    value = field.parts[-1]
    match field.types[0]:
        case GGUFValueType.ARRAY:
            return value.tolist()
        case GGUFValueType.STRING:
            return value.tobytes().decode(errors="replace")
        case GGUFValueType.FLOAT32:
            return float(str(value[0]))  # the shortest decimal, which is what config.json had: 1e-05, not 9.99999e-06
    return value.item()


def _entry(path: Path, field: ReaderField, data_start: int, file_size: int) -> TensorEntry:
    *_, sizes, type_number, offset = field.parts
    subject = f"the tensor {field.name} in {path}"
    if not 1 <= len(sizes) <= MAX_DIMENSIONS or not sizes.all():
        raise CheckpointError(f"{subject} has an impossible shape; download the file again")
    shape = tuple(reversed(sizes.tolist()))
    try:
        type = GGMLQuantizationType(type_number.item())
    except ValueError:
        raise CheckpointError(
            f"{subject} has type number {type_number.item()}, which the gguf package does not know; "
            "upgrade that package, or choose another quantization such as Q4_K_M"
        ) from None
    block_weights, block_bytes = GGML_QUANT_SIZES[type]
    if shape[-1] % block_weights:
        raise CheckpointError(
            f"{subject} has rows of {shape[-1]:,}, but {type.name} has blocks of {block_weights}; download it again"
        )
    start, nbytes = data_start + offset.item(), math.prod(shape) // block_weights * block_bytes
    if start + nbytes > file_size:
        raise CheckpointError(
            f"{subject} ends at byte {start + nbytes:,}, but the file has only {file_size:,}, so it is cut short or "
            "damaged; download it again"
        )
    return TensorEntry(path, field.name, type.name, shape, start, nbytes)
