"""Which part of each tensor a device holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import WeightFormat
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
        if cut.size % format.group_size or any(span.start % format.group_size for span in cut.spans if span):
            raise OptionError(
                f"shares of {cut.size} inputs would part the groups of {format.group_size} that weights in {format} "
                "have a scale for; lower tensor_parallel_size"
            )
        spans = tuple(range(format.group_count(span.start), format.group_count(span.stop)) for span in cut.spans)
        groups = Cut(format.group_count(cut.size), spans)
        one_group = format.row_arrays(format.group_size)
        return {
            name: (format.group_count(inputs) * array.length, groups.times(array.length))
            for name, array in one_group.items()
        }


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
