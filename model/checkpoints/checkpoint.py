"""Finding the tensors that blocks ask for among a checkpoint's, by the names that its family gives them."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pallasite.model.checkpoints.stored import Stored, join_floats, join_outputs, stack_experts, take_outputs
from pallasite.model.checkpoints.unread import report_unread
from pallasite.model.config import ModelConfig
from pallasite.model.errors import CheckpointError
from pallasite.model.families.family import Family
from pallasite.model.formats.assembly import UnheldScheme
from pallasite.model.formats.matrix import Matrix
from pallasite.model.weights import Name

EMBEDDING, HEAD = Name("embedding", None), Name("head", None)
COMPARED_ROWS = 1024  # at a time, so that comparing two tables holds neither


class Checkpoint:
    """Any matrix may be quantized, so rows are chosen with `take_outputs`, and columns never."""

    def __init__(self, location: Path, tensors: Sequence[Stored], family: Family, config: ModelConfig) -> None:
        self._layers = config.layers
        self._location, self._family = location, family
        self.tensors = tensors  # also one whose name a later file has again
        self._by_key = {family.usual_name(stored.key): stored for stored in tensors}
        # As in transformers, either of a tied pair stands for both, and a pair that differs is not tied after all.
        tables = [table for name in (EMBEDDING, HEAD) if (table := self._find(self._keys(name)[0]))]
        self.tied = config.head.tied and (len(tables) < 2 or _are_equal(*tables))
        self._tied_tables = tables if self.tied else []
        self.has_head = self.tied or self._find(self._keys(HEAD)[0]) is not None

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        if name.layer is None or name.block not in self._family.stored_rows:
            return self._as_stored(name, outputs, inputs)
        rows = self._family.stored_rows[name.block](self._layers[name.layer])
        tensor = self._as_stored(name, rows.sizes, inputs)
        if inputs is None:
            return Matrix.of(tensor.values[..., rows.order])
        return take_outputs(tensor, rows.order)

    def _as_stored(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        if name.experts:
            return self._experts(name, name.experts, outputs, inputs)
        tensor = self._joined(name, outputs, inputs)
        if self._family.norm_offset and name.block.endswith("norm"):
            return Matrix.of(tensor.values.astype(np.float32) + self._family.norm_offset)
        return tensor

    def check_all_read(self, names: Iterable[Name], layer_count: int) -> None:
        """`names` are all that the model has. No other stored tensor is passed over in silence."""
        read = {*self._tied_tables, *(stored for name in names for stored in self.sources(name))}
        unread = {stored.label: stored for stored in self.tensors if stored not in read}

        def is_zero(label: str) -> bool:
            stored = unread[label]
            return stored.format is not None and not stored.is_quantized and not stored.read().values.any()

        read_labels = {stored.label for stored in read}
        report_unread(self._location, self._family, layer_count, read_labels, list(unread), is_zero)

    def sources(self, name: Name) -> list[Stored]:
        """Every stored tensor that `read` uses for this name."""
        if name.experts and (stacked := self._stacked(name)):
            return [stacked]
        return [stored for expert in range(name.experts or 1) for stored in self._parts(name, expert)]

    def _stacked(self, name: Name) -> Stored | None:
        key = self._family.stacked_experts[name.block].format(name.layer)
        return self._find(key if name.part == "weight" else f"{key}_{name.part}")

    def _experts(self, name: Name, count: int, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        stacked = self._stacked(name)
        if not stacked:
            try:
                return stack_experts(count, lambda expert: self._joined(name, outputs, inputs, expert))
            except UnheldScheme as error:
                raise CheckpointError(
                    f"the tensors like {self._parts(name)[0].label} cannot be held: {error}"
                ) from None
        if inputs is None:
            return stacked.load((count, sum(outputs)))
        if self._family.transposed_experts and not stacked.is_quantized:
            return Matrix.of(stacked.load((count, inputs, sum(outputs))).values.swapaxes(1, 2))
        return stacked.load((count, sum(outputs), inputs))

    def _joined(self, name: Name, outputs: tuple[int, ...], inputs: int | None, expert: int = 0) -> Matrix:
        stored = self._parts(name, expert)
        sizes = outputs if len(stored) == len(outputs) else (sum(outputs),)
        transposed = self._family.transposed_layers and name.layer is not None

        def read(part: Stored, size: int) -> Matrix:
            if inputs is None and len(part.shape) > 1 and math.prod(part.shape) == size:  # a convolution's taps
                return Matrix.of(part.load(part.shape).dequantize(np.float32).ravel())
            shape = (size,) if inputs is None else (size, inputs)
            # A quantized matrix always has a row for each output, since its groups run along the inputs.
            is_transposed = transposed and not part.is_quantized
            return Matrix.of(part.load(shape[::-1]).values.T) if is_transposed else part.load(shape)

        parts = (read(part, size) for part, size in zip(stored, sizes, strict=True))
        format = stored[0].format
        are_like_floats = all(part.format == format and not part.is_quantized for part in stored)
        if len(stored) == 1 or inputs is None or format is None or not are_like_floats:
            return join_outputs(list(parts))
        return join_floats(parts, (sum(sizes), inputs), format)

    def _parts(self, name: Name, expert: int = 0) -> list[Stored]:
        if name == EMBEDDING and self._tied_tables:
            return self._tied_tables[:1]
        parts = []
        for key in self._keys(name, expert):
            if not (stored := self._find(key)):
                names = " or ".join(dict.fromkeys([key, self._family.other_name(key)]))
                raise CheckpointError(f"{self._location} lacks the tensor {names}, which its config.json calls for")
            parts.append(stored)
        return parts

    def _keys(self, name: Name, expert: int = 0) -> list[str]:
        modules = self._family.modules[name.block]
        return [f"{module.format(name.layer, expert=expert)}.{name.part}" for module in modules]

    def _find(self, unprefixed: str) -> Stored | None:
        stored = next(filter(None, (self._by_key.get(prefix + unprefixed) for prefix in self._family.prefixes)), None)
        if stored and stored.format is None:
            raise CheckpointError(
                f"the tensor {stored.label} is stored as {stored.stored_type}, and no quantization_config says how to "
                "decode it; use a checkpoint in float32, bfloat16 or float16"
            )
        return stored


def _are_equal(first: Stored, second: Stored) -> bool:
    """Every row counts: a fine-tune may have trained only those of its new tokens."""
    if first.shape != second.shape or not first.shape or not first.read_rows or not second.read_rows:
        return False
    for start in range(0, first.shape[0], COMPARED_ROWS):
        rows = slice(start, min(start + COMPARED_ROWS, first.shape[0]))
        ours, theirs = first.read_rows(rows), second.read_rows(rows)
        # Comparing bytes is far quicker than comparing bfloat16 values.
        same_bytes = ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()
        if not same_bytes and not np.array_equal(ours.astype(np.float32), theirs.astype(np.float32)):
            return False
    return True
