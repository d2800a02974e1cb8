"""A weight format: how the codes, scales and zero points of one matrix stand for its weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

RUN = 32  # codes narrower than a byte are packed so many at a time
BYTE_FLOATS = ("e4m3", "e8m0")  # scales that are kept as their bits, in uint8
DIVIDED = "_by_"  # in the name of a `divided` format, before its stride
_PLANES = {"uint2": (2,), "uint3": (2, 1), "uint4": (4,), "uint5": (4, 1), "uint6": (4, 2)}


class ZeroPoint(NamedTuple):
    """The offset that is taken from each code of a group: a stored number times `step`."""

    dtype: str
    step: float


class Minimum(NamedTuple):
    """The offset that is taken from each weight of a group, after its scale."""

    dtype: str


class Block(NamedTuple):
    """A run of groups, whose scales share one more factor. So do their minimums."""

    dtype: str
    size: int | None  # in inputs; None for a whole row


class RowArray(NamedTuple):
    """What one output has in one of a matrix's arrays."""

    dtype: np.dtype
    length: int


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `scale * (level - zero point) - minimum`. A float format has codes alone, which are the weights.

    A code's level is the code less `center`, or its entry in `levels`.
    """

    name: str  # in options, saved models and the names of kernels
    code_type: str  # a dtype, or "uint2" to "uint6"
    scale_type: str | None = None  # a dtype, or one of `BYTE_FLOATS`
    group_size: int | None = None  # inputs that share a scale and an offset; None for a whole row
    offset: ZeroPoint | Minimum | None = None
    center: int = 0
    levels: tuple[float, ...] | None = None
    block: Block | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def is_quantized(self) -> bool:
        return self.scale_type is not None

    @property
    def has_integer_codes(self) -> bool:
        return "int" in self.code_type

    @property
    def code_bits(self) -> int:
        return sum(self.planes) or 8 * jnp.dtype(self.code_type).itemsize

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit fields that a code narrower than a byte is kept in, lowest first."""
        return _PLANES.get(self.code_type, ())

    @property
    def largest_code(self) -> float:
        if self.planes:
            return float(2**self.code_bits - 1)
        return float((jnp.iinfo if self.has_integer_codes else jnp.finfo)(self.code_type).max)

    @property
    def level_step(self) -> float | None:
        """A unit in which every entry of `levels` is a signed byte, if there is one. Integer kernels count in it."""
        for step in (1, 1 / 2, 1 / 4, 1 / 8):
            if all(level % step == 0 and abs(level / step) < 128 for level in self.levels or ()):
                return step
        return None

    @property
    def codes_per_item(self) -> int:
        """Codes narrower than a byte share one."""
        return max(1, 8 // self.code_bits)

    @property
    def item_type(self) -> np.dtype:
        """Of the array that holds the codes."""
        return jnp.dtype("uint8" if self.planes else self.code_type)

    @property
    def stride(self) -> int:
        """The fewest inputs that share nothing with their neighbours, unless it is shared by the whole row."""
        return max(RUN, self.group_size, (self.block and self.block.size) or 0) if self.group_size else 1

    def divided(self, stride: int) -> "WeightFormat":
        """The format that holds the same weights with a shorter stride, by repeating what was shared."""
        if not self.group_size or stride >= self.stride:
            return self
        block = self.block._replace(size=min(self.block.size, stride)) if self.block and self.block.size else self.block
        name = f"{self.name.partition(DIVIDED)[0]}{DIVIDED}{stride}"
        return replace(self, name=name, group_size=min(self.group_size, stride), block=block)

    def group_count(self, inputs: int) -> int:
        return self._padded(inputs) // self.group_size if self.group_size else 1

    def row_arrays(self, inputs: int) -> dict[str, RowArray]:
        """The plain layout of a row, by the names of `Matrix`'s arrays. It is padded to whole strides."""
        padded, groups = self._padded(inputs), self.group_count(inputs)
        arrays = {"codes": RowArray(self.item_type, padded * self.code_bits // 8 if self.planes else padded)}
        if self.scale_type:
            arrays["scales"] = RowArray(
                jnp.dtype("uint8" if self.scale_type in BYTE_FLOATS else self.scale_type), groups
            )
        if self.offset:
            arrays["zeros"] = RowArray(jnp.dtype(self.offset.dtype), groups)
        if self.block:
            blocks = padded // self.block.size if self.block.size else 1
            arrays["block_scales"] = RowArray(jnp.dtype(self.block.dtype), blocks)
            if isinstance(self.offset, Minimum):
                arrays["block_zeros"] = arrays["block_scales"]
        return arrays

    def _padded(self, inputs: int) -> int:
        return inputs + -inputs % self.stride


FLOAT32 = WeightFormat("float32", code_type="float32")
BFLOAT16 = WeightFormat("bfloat16", code_type="bfloat16")
FLOAT16 = WeightFormat("float16", code_type="float16")
INT8 = WeightFormat("int8", code_type="int8", scale_type="float32")
FP8 = WeightFormat("fp8", code_type="float8_e4m3fn", scale_type="float32")
# With zero points in sixteenths, a code minus its zero point is exact in bfloat16.
INT4 = WeightFormat("int4", code_type="uint4", scale_type="float16", group_size=32, offset=ZeroPoint("uint8", 1 / 16))

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # the values of a 4-bit float
MXFP4 = WeightFormat("mxfp4", "uint4", "e8m0", group_size=32, levels=E2M1)
NVFP4 = WeightFormat("nvfp4", "uint4", "e4m3", group_size=16, levels=E2M1, block=Block("float32", None))

# The format of a `MixedMatrix`, whose parts have their own.
MIXED = WeightFormat("mixed", code_type="uint8", scale_type="float32")

# Those that float weights can be converted to. `catalog.py` has the ones that only other tools write.
FORMATS = {format.name: format for format in (FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP8, MXFP4, NVFP4)}
FLOAT_FORMATS = {name: format for name, format in FORMATS.items() if not format.is_quantized}
