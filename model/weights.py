"""How blocks ask for their weights, wherever those come from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Array, Float

from pallasite.cpu_kernels.machine import return_freed_memory
from pallasite.model.formats.matrix import AnyMatrix, Matrix
from pallasite.model.formats.quantize import Importance, head_importance, quantize
from pallasite.model.formats.weight_format import FORMATS, INT8, WeightFormat
from pallasite.model.ops.reference import Ops
from pallasite.model.partition import TensorAxes, TensorCut
from pallasite.sharding.axes import Axis
from pallasite.sharding.mesh import DeviceGroup

# The ops read these matrices along either axis, so they are floats in the plain layout, whatever the others are.
UNPACKED_BLOCKS = ("latent_up",)
LARGE_MATRIX_BYTES = 1 << 20


class Name(NamedTuple):
    block: str
    layer: int | None
    part: str = "weight"
    experts: int | None = None  # how many matrices are stacked on a leading axis


class Source(Protocol):
    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        """One tensor in the plain layout. `outputs` are the sizes of its fused parts; a vector has no `inputs`."""


@dataclass(frozen=True)
class WeightFormats:
    """The format that each float matrix is given while it loads. Both fields are keys of `FORMATS`."""

    dtype: str  # of matrices that are not quantized
    quantization: str | None = None

    @property
    def used(self) -> list[str]:
        """The names of the head's format and the layers'."""
        return sorted({self.of(Name("head", None)).name, self.of(Name("qkv", 0)).name})

    def of(self, name: Name) -> WeightFormat:
        if not self.quantization or name.block in ("positions", "router", "delta_gates", *UNPACKED_BLOCKS):
            return FORMATS[self.dtype]
        format = FORMATS[self.quantization]
        # Errors in the embedding and the head reach the logits undamped, so they keep 8 bits.
        return INT8 if format.code_bits < 8 and name.layer is None else format


@dataclass(frozen=True)
class Weights:
    """Blocks ask for whole tensors by their logical axes, and get one device's share of each, as `supply` makes it."""

    supply: Callable[[Name, TensorAxes], Any]
    shards: int = 1
    layer: int | None = None

    @classmethod
    def given(cls, tensors: Mapping[Name, Any], shards: int = 1) -> Self:
        return cls(lambda name, axes: tensors[name], shards)

    def of_layer(self, layer: int) -> Self:
        return replace(self, layer=layer)

    def matrix(self, block: str, outputs: tuple[Axis, ...], inputs: Axis, experts: int | None = None) -> AnyMatrix:
        axes = TensorAxes(outputs, inputs, summed=inputs.is_split)
        return self.supply(Name(block, self.layer, experts=experts), axes)

    def bias(
        self, block: str, outputs: tuple[Axis, ...], inputs: Axis, experts: int | None = None
    ) -> Float[Array, "*experts outputs"]:
        """Of the matrix that has these axes."""
        return self.supply(Name(block, self.layer, "bias", experts), TensorAxes(outputs, summed=inputs.is_split))

    def vector(self, block: str, part: str, *axes: Axis) -> Float[Array, "size"]:
        """It has an axis for each fused part."""
        return self.supply(Name(block, self.layer, part), TensorAxes(axes))


@dataclass(frozen=True)
class Loader:
    """Reads, converts, cuts and packs one tensor at a time, so that loading needs little more than the result."""

    source: Source
    ops: Ops
    formats: WeightFormats
    devices: DeviceGroup
    on_matrix: Callable[[], None] = lambda: None
    tensors: dict[Name, Any] = field(default_factory=dict)
    cuts: dict[Name, TensorCut] = field(default_factory=dict)

    def __call__(self, name: Name, axes: TensorAxes) -> Any:
        cut = self.cuts[name] = TensorCut.of(axes, len(self.devices))
        outputs, inputs = axes.sizes
        with jax.default_device(next(iter(self.devices.local.values()), None)):
            tensor = self.source.read(name, outputs, inputs)
            plain = tensor.values.astype("float32") if inputs is None else self._converted(name, tensor)
        pack: Any = jax.device_put if inputs is None or name.block in UNPACKED_BLOCKS else self.ops.pack
        self.tensors[name] = self.devices.distribute(lambda place: pack(cut.share(plain, place)))
        if inputs is not None:
            jax.block_until_ready(self.tensors[name])
            self.on_matrix()
        return self.tensors[name]

    def _converted(self, name: Name, matrix: Matrix) -> Matrix:
        """A matrix that arrives quantized keeps its own format, since a second rounding would add to its error."""
        wanted = self.formats.of(name)
        if name.block in UNPACKED_BLOCKS:
            return Matrix.of(matrix.dequantize(wanted.code_type))
        if matrix.format.is_quantized or matrix.format == wanted:
            return matrix
        if matrix.nbytes >= LARGE_MATRIX_BYTES:
            return_freed_memory()  # of the matrices before, and of any compiling of their rounding
        return quantize(matrix, wanted, self._importance(name, matrix))

    def _importance(self, name: Name, matrix: Matrix) -> Importance:
        """In int8 the head makes about half of a model's error, so it is worth a search; beside int4 it is not."""
        if self.formats.quantization != INT8.name or name.block not in ("embedding", "head"):
            return None
        if not isinstance(matrix.values, np.ndarray):  # random weights, which may be mere shapes
            return None
        norm = self.source.read(Name("final_norm", None), matrix.shape[-1:], None)
        return head_importance(matrix, norm.values)
