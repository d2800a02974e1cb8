"""A quantized matrix among the tensors of a file, and the unpacking that the methods share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped, UInt8

from pallasite.model.checkpoints.safetensors_files import FileTensor
from pallasite.model.formats.assembly import UnheldScheme, integer_matrix, reordered
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import WeightFormat

SCALE_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
WORD_BITS = 32


class Packed(NamedTuple):
    """What is known of a matrix before its codes are read."""

    shape: tuple[int, ...]
    format: WeightFormat
    read: Callable[[], Matrix]
    is_reordered: bool = False


@dataclass(frozen=True)
class Parts:
    """The tensors whose names begin with a matrix's `stem`. It notes those that are taken."""

    stem: str
    tensors: Mapping[str, FileTensor]
    taken: set[str] = field(default_factory=set)

    def find(self, ending: str) -> FileTensor | None:
        if tensor := self.tensors.get(self.stem + ending):
            self.taken.add(tensor.key)
        return tensor

    def take(self, ending: str, *types: str, axes: int | None = None) -> FileTensor:
        if not (tensor := self.find(ending)):
            raise UnheldScheme(f"the files lack {self.stem}{ending}")
        if types and tensor.dtype not in types:
            raise UnheldScheme(f"{tensor.key} is stored as {tensor.dtype}, but must be {' or '.join(types)}")
        if axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
            raise UnheldScheme(f"{tensor.key} has the impossible shape {tensor.shape}")
        return tensor


class Method(NamedTuple):
    """One tool's way of storing matrices, with the settings of one checkpoint."""

    stem_of: Callable[[FileTensor], str | None]  # of the matrix, if this tensor marks a quantized one
    unpack: Callable[[Parts], Packed]
    usual_format: WeightFormat  # of the layers' matrices, for a plan that has only config.json
    weight_ending: str = ".weight"  # after the stem, in the name that the float matrix has


def stem_before(ending: str) -> Callable[[FileTensor], str | None]:
    return lambda tensor: tensor.key.removesuffix(ending) if tensor.key.endswith(ending) else None


def check_shape(tensor: FileTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise UnheldScheme(f"{tensor.key} has the shape {tensor.shape}, but the other parts call for {shape}")


def split_fields(words: Shaped[np.ndarray, "*rows words"], bits: int) -> UInt8[np.ndarray, "*rows fields"]:
    """Each row is a stream of bit fields, lowest first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    if 8 % bits:
        single_bits = np.unpackbits(stream, -1, stream.shape[-1] * 8 // bits * bits, bitorder="little")
        return np.packbits(single_bits.reshape(*stream.shape[:-1], -1, bits), -1, bitorder="little")[..., 0]
    fields = [stream >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*stream.shape[:-1], -1)


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // WORD_BITS)


def group_size_of(inputs: int, groups: int, *stated: int | None) -> int:
    """A config may give some modules a group size of their own, so the shapes decide."""
    if fitting := [size for size in stated if size and size > 0 and -(-inputs // size) == groups]:
        return fitting[0]
    if inputs % groups:
        raise UnheldScheme(f"its {groups} groups do not fit its {inputs} inputs")
    return inputs // groups


def integer_format(bits: int, group_size: int | None, scale_type: str, has_zeros: bool) -> WeightFormat:
    """The one that `integer_matrix` chooses. A `group_size` of None is a whole row."""
    groups = 2 if group_size else 1
    scales = np.ones((1, groups), scale_type)
    codes = np.zeros((1, groups * (group_size or WORD_BITS)), np.uint8)
    return integer_matrix(codes, scales, codes[:, :groups] if has_zeros else None, bits, group_size).format


def by_group_index(
    codes: UInt8[np.ndarray, "outputs inputs"],
    group_of_input: Int[np.ndarray, "inputs"] | None,
    group_size: int,
    assemble: Callable[[np.ndarray], Matrix],
) -> Matrix:
    """Rounding in order of activation scatters a group's inputs. Sorting the columns brings them together again."""
    if group_of_input is None:
        return assemble(codes)
    order = np.argsort(group_of_input, kind="stable")
    if not np.array_equal(group_of_input[order], np.arange(codes.shape[-1]) // group_size):
        raise UnheldScheme(f"its g_idx does not give every group {group_size} inputs")
    return reordered(assemble(codes.take(order, -1)), order)
