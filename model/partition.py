"""Which part of each tensor a device holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix, MixedMatrix, Part
from pallasite.model.formats.weight_format import RUN, WeightFormat
from pallasite.sharding.axes import Axis, Cut


@dataclass(frozen=True)
class TensorAxes:
    """The logical axes of a tensor. The block that asks for it declares them, and sharding follows from them."""

    outputs: tuple[Axis, ...]  # one for each fused part
    inputs: Axis | None = None  # a vector has none
    summed: bool = False  # the devices' products are added up, so only the first device may add a bias

    @property
    def sizes(self) -> tuple[tuple[int, ...], int | None]:
        """The whole tensor's outputs and inputs, as a `Source` takes them."""
        return tuple(axis.size for axis in self.outputs), None if self.inputs is None else self.inputs.size

    def shape(self, experts: int | None) -> tuple[int, ...]:
        outputs, inputs = self.sizes
        return tuple(size for size in (experts, sum(outputs), inputs) if size)


@dataclass(frozen=True)
class TensorCut:
    """How one tensor, in the plain layout, is shared out. It is quantized first, so every share has the same codes."""

    axes: TensorAxes
    outputs: tuple[tuple[int, Cut], ...]  # the size and the cut of each fused part
    inputs: tuple[int, Cut] | None

    @classmethod
    def of(cls, axes: TensorAxes, shards: int) -> "TensorCut":
        outputs = tuple((axis.size, axis.cut(shards)) for axis in axes.outputs)
        inputs = None if axes.inputs is None else (axes.inputs.size, axes.inputs.cut(shards))
        return cls(axes, outputs, inputs)

    def share(self, tensor: Any, place: int) -> Any:
        if len(self.outputs[0][1].spans) == 1:
            return tensor
        if self.inputs is None:
            return _take(tensor, -1, self.outputs, place) * (place == 0 or not self.axes.summed)
        if isinstance(tensor, MixedMatrix):
            return self._share_of_parts(tensor, place)
        tensor = self._divided(tensor)
        arrays = tensor.map_rows(lambda array: _take(array, -2, self.outputs, place)).arrays
        for name, columns in self._columns(tensor.format).items():
            arrays[name] = _take(arrays[name], -1, [columns], place)
        _, input_cut = self.inputs
        return Matrix.from_arrays(arrays, tensor.format, input_cut.size)

    def join(self, shares: Sequence[Any]) -> Any:
        """Undo `share`, on the host."""
        if len(shares) == 1:
            return shares[0]
        if self.inputs is None:
            return _put(shares, -1, self.outputs)
        if isinstance(shares[0], MixedMatrix):
            return self._join_parts(shares)
        format, arrays = shares[0].format, shares[0].arrays
        if self.axes.summed:
            for name, columns in self._columns(format).items():
                arrays[name] = _put([share.arrays[name] for share in shares], -1, [columns])
        else:
            for name in arrays:
                arrays[name] = _put([share.arrays[name] for share in shares], -2, self.outputs)
        inputs, _ = self.inputs
        return Matrix.from_arrays(arrays, format, inputs)

    def _columns(self, format: WeightFormat) -> dict[str, tuple[int, Cut]]:
        """For each array of a matrix that the cut of its inputs touches, that cut in the array's own columns."""
        if self.inputs is None or not self.axes.summed:
            return {}
        if not format.group_size:  # every share needs the whole row's scale
            return {"codes": self.inputs}
        inputs, cut = self.inputs

        def stride_count(inputs: int) -> int:
            return -(-inputs // format.stride)

        spans = tuple(range(stride_count(span.start), stride_count(span.stop)) for span in cut.spans)
        strides = Cut(stride_count(cut.size), spans)
        one, two = format.row_arrays(format.stride), format.row_arrays(2 * format.stride)
        return {
            name: (stride_count(inputs) * array.length, strides.times(array.length))
            for name, array in one.items()
            if array != two[name]  # the others belong to the whole row
        }

    def _divided(self, matrix: Matrix) -> Matrix:
        """A cut within a group repeats that group's scale on both sides."""
        if self.inputs is None or not self.axes.summed:
            return matrix
        _, cut = self.inputs
        stride = math.gcd(matrix.format.stride, cut.size, *(span.start for span in cut.spans if span))
        if matrix.format.group_size and stride % RUN:
            raise OptionError(
                f"shares of {cut.size} inputs would part the runs of {RUN} that weights in {matrix.format} are "
                "kept in; lower tensor_parallel_size"
            )
        return matrix.divided(stride)

    def _share_of_parts(self, matrix: MixedMatrix, place: int) -> Matrix:
        shares = []
        for part, cut in zip(matrix.parts, self._of_parts(matrix, lambda size, _: size), strict=True):
            share = replace(part, matrix=cut.share(part.matrix, place))
            if part.order is not None and self.inputs and self.axes.summed:
                # Columns are cut as they are stored, so a device needs inputs that the others computed.
                _, gathered_at = np.unique(self._gathered_inputs(), return_index=True)
                order = _take(jnp.asarray(gathered_at, jnp.int32)[part.order], -1, [self.inputs], place)
                share = replace(share, order=order, shards=len(self.inputs[1].spans))
            shares.append(share)
        return MixedMatrix.of_parts(shares)

    def _join_parts(self, shares: Sequence[MixedMatrix]) -> Matrix:
        parts = []
        for index, cut in enumerate(self._of_parts(shares[0], lambda _, cut: cut.size)):
            pieces = [share.parts[index] for share in shares]
            order = pieces[0].order
            if self.inputs and pieces[0].shards > 1:
                order = self._gathered_inputs()[_put([piece.order for piece in pieces], -1, [self.inputs])]
            parts.append(Part(cut.join([piece.matrix for piece in pieces]), order))
        return MixedMatrix.of_parts(parts)

    def _of_parts(self, matrix: MixedMatrix, size_of: Callable[[int, Cut], int]) -> list["TensorCut"]:
        """The cut of each part of a whole matrix or of a share, as `size_of` measures its axes of outputs."""
        axes_ends = list(accumulate((size_of(*axis) for axis in self.outputs), initial=0))
        parts_ends = list(accumulate((part.matrix.shape[-2] for part in matrix.parts), initial=0))
        if not set(parts_ends) <= set(axes_ends):
            raise OptionError("a matrix changes format within one axis of its outputs, so set tensor_parallel_size=1")
        bounds = pairwise(axes_ends.index(end) for end in parts_ends)
        return [replace(self, outputs=self.outputs[first:last]) for first, last in bounds]

    def _gathered_inputs(self) -> np.ndarray:
        """The input at each place of all devices' shares, side by side. Padding counts as one past the last."""
        assert self.inputs
        inputs, cut = self.inputs
        return np.array([[*span, *[inputs] * (cut.size - len(span))] for span in cut.spans], np.int32).ravel()


def _take(array: Any, axis: int, parts: Sequence[tuple[int, Cut]], place: int) -> Any:
    numpy: Any = np if isinstance(array, np.ndarray) else jnp
    array, start, pieces = array.swapaxes(axis, 0), 0, []
    for size, cut in parts:
        span = cut.spans[place]
        padding = numpy.zeros((cut.size - len(span), *array.shape[1:]), array.dtype)
        pieces += [piece.swapaxes(0, axis) for piece in (array[start + span.start : start + span.stop], padding)]
        start += size
    return numpy.concatenate(pieces, axis)


def _put(shares: Sequence[Any], axis: int, parts: Sequence[tuple[int, Cut]]) -> np.ndarray:
    shape = list(shares[0].shape)
    shape[axis] = sum(size for size, _ in parts)
    whole = np.zeros(shape, shares[0].dtype)
    for place in reversed(range(len(shares))):  # the first device, which alone has a summed bias, writes last
        share, start, own_start = np.asarray(shares[place]).swapaxes(axis, 0), 0, 0
        for size, cut in parts:
            span = cut.spans[place]
            whole.swapaxes(axis, 0)[start + span.start : start + span.stop] = share[own_start : own_start + len(span)]
            start, own_start = start + size, own_start + cut.size
    return whole
