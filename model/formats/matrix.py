"""Weight matrices as pytrees: plain ones, which anything can read, and packed ones, which only their ops can."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallasite.model.formats.decoding import decode_rows
from pallasite.model.formats.weight_format import FLOAT_FORMATS, MIXED, WeightFormat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Weights of shape `[*experts, outputs, inputs]` in the plain layout, which is the same on every device.

    Each array is `[*experts, outputs, length]`, and `format.row_arrays` gives its type and length. This is the layout
    that sources read, that devices' shares are cut from, and that saved models hold.
    """

    codes: Any
    scales: Any
    zeros: Any
    format: WeightFormat = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    block_scales: Any = None
    block_zeros: Any = None

    @classmethod
    def of(cls, weights: Any) -> "Matrix":
        """A matrix of float weights."""
        if weights.dtype.name not in FLOAT_FORMATS:
            raise TypeError(f"an array of {weights.dtype.name} holds codes, which are no weights without their scales")
        return cls(weights, None, None, FLOAT_FORMATS[weights.dtype.name], tuple(weights.shape))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], format: WeightFormat, inputs: int) -> "Matrix":
        """The inverse of `arrays`."""
        shape = (*arrays["codes"].shape[:-1], inputs)
        return cls(**{"scales": None, "zeros": None, **arrays}, format=format, shape=shape)

    @classmethod
    def abstract(cls, format: WeightFormat, shape: tuple[int, ...]) -> "Matrix":
        """A matrix whose arrays are mere shapes."""
        *rows, inputs = shape
        layout = format.row_arrays(inputs)
        arrays = {name: jax.ShapeDtypeStruct((*rows, row.length), row.dtype) for name, row in layout.items()}
        return cls.from_arrays(arrays, format, inputs)

    @property
    def arrays(self) -> dict[str, Any]:
        """Those that the format has, by name."""
        return {name: getattr(self, name) for name in self.format.row_arrays(self.shape[-1])}

    @property
    def values(self) -> Any:
        """The weights of a float matrix, with no copy."""
        if self.format.is_quantized:
            raise TypeError(f"a matrix in {self.format} holds codes, not weights; dequantize it")
        return self.codes

    @property
    def nbytes(self) -> int:
        return _nbytes(self)

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        """Those whose kernels a product with this matrix runs."""
        return (self.format,)

    def divided(self, stride: int) -> "Matrix":
        """The same weights, in a format whose inputs can be cut at every multiple of `stride`."""
        format, inputs = self.format.divided(stride), self.shape[-1]
        if format == self.format:
            return self
        old, new = self.format.row_arrays(self.format.stride), format.row_arrays(self.format.stride)
        arrays = {
            name: getattr(self, name).repeat(new[name].length // old[name].length, -1)[..., : row.length]
            for name, row in format.row_arrays(inputs).items()
        }
        return Matrix.from_arrays(arrays, format, inputs)

    def map_rows(self, select: Callable[[Any], Any]) -> "Matrix":
        """The matrix of other rows or experts. `select` gets each array, and must leave its last axis alone."""
        selected = jax.tree.map(select, self)
        return replace(selected, shape=(*selected.codes.shape[:-1], self.shape[-1]))

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "*experts outputs inputs"]:
        if not self.format.is_quantized:
            return self.values.astype(dtype)
        return decode_rows(self.arrays, self.format)[..., : self.shape[-1]].astype(dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """Some outputs of a `MixedMatrix`."""

    matrix: Any  # a `Matrix`, or what `Ops.pack` made of one
    order: Any = None  # int32 `[*experts, inputs]`: the input that each of the matrix's columns multiplies
    shards: int = field(default=1, metadata={"static": True})  # the devices whose inputs `order` counts through


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedMatrix(Matrix):
    """Runs of outputs that differ in format, or whose columns are in another order. Its arrays are its parts'."""

    parts: tuple[Part, ...] = ()

    @classmethod
    def of_parts(cls, parts: Sequence[Part]) -> "MixedMatrix":
        *experts, _, inputs = parts[0].matrix.shape
        outputs = sum(part.matrix.shape[-2] for part in parts)
        return cls(None, None, None, MIXED, (*experts, outputs, inputs), parts=tuple(parts))

    @property
    def arrays(self) -> dict[str, Any]:
        raise TypeError("a mixed matrix has no arrays of its own; read those of its parts, or dequantize it")

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(part.matrix.format for part in self.parts)

    def map_rows(self, select: Callable[[Any], Any]) -> "Matrix":
        raise TypeError("the rows of a mixed matrix lie in several parts; select from those, or dequantize it")

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "*experts outputs inputs"]:
        def in_order_of_inputs(part: Part) -> Array:
            weights = part.matrix.dequantize(dtype)
            if part.order is None:
                return weights
            return jnp.take_along_axis(weights, jnp.argsort(part.order)[..., None, :], -1)

        return jnp.concatenate([in_order_of_inputs(part) for part in self.parts], -2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrix:
    """A matrix in the layout of one back end's kernels. `Ops.pack` makes it, and only the same ops can read it."""

    packed: Any  # an array, or a pytree of them
    format: WeightFormat = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})  # of the weights, not of any array

    @property
    def nbytes(self) -> int:
        return _nbytes(self)


# What a loaded block holds: ops leave a matrix plain where their kernels read that layout.
AnyMatrix = Matrix | PackedMatrix


def as_plain(matrix: AnyMatrix) -> Matrix:
    if not isinstance(matrix, Matrix):
        raise TypeError("these ops read the plain layout, but other ops packed the matrix; unpack it with those")
    return matrix


def as_packed(matrix: AnyMatrix) -> PackedMatrix:
    if not isinstance(matrix, PackedMatrix):
        raise TypeError("these ops read a layout of their own, but the matrix is plain; pack it with them")
    return matrix


def formats_in(tree: Any) -> set[WeightFormat]:
    """Of all the matrices in a pytree, plain or packed. A mixed one counts as its parts."""

    def has_one_format(node: Any) -> bool:
        return isinstance(node, AnyMatrix) and node.format != MIXED

    return {leaf.format for leaf in jax.tree.leaves(tree, is_leaf=has_one_format) if has_one_format(leaf)}


def _nbytes(matrix: AnyMatrix) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(matrix))
