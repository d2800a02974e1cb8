"""A tensor of a checkpoint, as transformers would name and arrange it, whichever tool wrote the files."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Int

from pallasite.model.errors import CheckpointError
from pallasite.model.formats import assembly
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import WeightFormat


@dataclass(frozen=True, eq=False)
class Stored:
    """Nothing is read until `load` is called."""

    key: str  # transformers' name
    label: str  # the file's own name, for messages
    shape: tuple[int, ...]  # of the weights, not of their codes
    format: WeightFormat | None  # that `read` gives; None where the values are no weights
    read: Callable[[], Matrix]
    stored_type: str  # the file's word for it, such as "BF16" or "Q4_K"
    read_rows: Callable[[slice], np.ndarray] | None = None  # of float tensors that can be read in part
    is_reordered: bool = False  # its columns are in another order than the inputs
    parts: tuple["Stored", ...] = ()  # that it was fused from, if their formats differ

    @property
    def is_quantized(self) -> bool:
        return self.format is not None and self.format.is_quantized

    def load(self, shape: tuple[int, ...]) -> Matrix:
        if self.shape != shape:
            raise CheckpointError(
                f"the tensor {self.label} has the shape {self.shape}, but config.json calls for {shape}"
            )
        return self.read()


def join_outputs(parts: Sequence[Matrix]) -> Matrix:
    """Vectors or matrices of the same inputs, one after the other."""
    if len(parts) == 1:
        return parts[0]
    if len(parts[0].shape) == 1:
        return Matrix.of(np.concatenate([part.values for part in parts]))
    if not any(part.format.is_quantized for part in parts) and len({part.format for part in parts}) > 1:
        parts = [Matrix.of(part.values.astype(np.float32)) for part in parts]
    return assembly.fuse(parts)


def take_outputs(matrix: Matrix, order: Int[np.ndarray, "outputs"]) -> Matrix:
    """These outputs in this order, also where they lie in parts of several formats."""
    parts = assembly.parts_of(matrix)
    starts = np.cumsum([0, *(part.matrix.shape[-2] for part in parts)])
    owners = np.searchsorted(starts, order, side="right") - 1
    taken = []
    for places in np.split(np.arange(len(order)), np.flatnonzero(np.diff(owners)) + 1):
        owner = owners[places[0]]
        take = partial(np.take, indices=order[places] - starts[owner], axis=-2)
        taken.append(replace(parts[owner], matrix=parts[owner].matrix.map_rows(take)))
    return assembly.of_parts(taken)


def stack_experts(count: int, read_expert: Callable[[int], Matrix]) -> Matrix:
    """Each float expert is copied into its place as it is read, so that they are not all held twice."""
    first = read_expert(0)
    if first.format.is_quantized:  # each may have an order of inputs of its own
        return assembly.stack_experts([first, *map(read_expert, range(1, count))])
    stack = np.empty((count, *first.shape), first.values.dtype)
    for index in range(count):
        expert = read_expert(index) if index else first
        if expert.format.is_quantized:
            raise assembly.UnheldScheme("only some of its experts are quantized")
        stack[index] = expert.values
    return Matrix.of(stack)


def join_floats(parts: Iterator[Matrix], shape: tuple[int, int], format: WeightFormat) -> Matrix:
    """Each part is copied into its place as it is read, so that they are not all held twice."""
    joined, end = np.empty(shape, format.code_type), 0
    for part in parts:
        start, end = end, end + len(part.values)
        joined[start:end] = part.values
        del part  # before the next is read
    return Matrix.of(joined)


def float_type(tensors: Sequence[Stored]) -> str | None:
    """The type that most weights of the layers' float matrices have; or else, of those outside the layers."""
    floats = [each for each in tensors if each.format and not each.is_quantized and len(each.shape) > 1]
    weights = Counter[str]()
    for stored in [each for each in floats if re.search(r"\.\d+\..*(weight|proj)$", each.key)] or floats:
        weights[str(stored.format)] += math.prod(stored.shape)
    return max(weights, key=weights.__getitem__, default=None)
