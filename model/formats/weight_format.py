"""A weight format: how the codes, scales and zero points of one matrix stand for its weights."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class ZeroPoint(NamedTuple):
    """The offset that is taken from each code of a group: a stored number times `step`."""

    dtype: str
    step: float


class RowArray(NamedTuple):
    """What one output has in one of a matrix's arrays."""

    dtype: np.dtype
    length: int


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `scale * (code - offset)`. A float format has codes alone, which are the weights."""

    name: str  # in options, saved models and the names of kernels
    code_type: str
    scale_type: str | None = None
    group_size: int | None = None  # inputs that share a scale and an offset; None for a whole row
    offset: ZeroPoint | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def is_quantized(self) -> bool:
        return self.scale_type is not None

    @property
    def has_integer_codes(self) -> bool:
        return jnp.issubdtype(self.code_type, jnp.integer)

    @property
    def code_bits(self) -> int:
        return self._code_limits.bits

    @property
    def largest_code(self) -> float:
        return float(self._code_limits.max)

    @property
    def codes_per_item(self) -> int:
        """Codes narrower than a byte share one."""
        return max(1, 8 // self.code_bits)

    @property
    def item_type(self) -> np.dtype:
        """Of the array that holds the codes."""
        return jnp.dtype(self.code_type if self.codes_per_item == 1 else "uint8")

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_size) if self.group_size else 1

    def row_arrays(self, inputs: int) -> dict[str, RowArray]:
        """The plain layout of a row, by the names of `Matrix`'s arrays. The last group's codes are padded."""
        groups = self.group_count(inputs)
        codes = groups * self.group_size if self.group_size else inputs
        arrays = {"codes": RowArray(self.item_type, codes // self.codes_per_item)}
        if self.scale_type:
            arrays["scales"] = RowArray(jnp.dtype(self.scale_type), groups)
        if self.offset:
            arrays["zeros"] = RowArray(jnp.dtype(self.offset.dtype), groups)
        return arrays

    @property
    def _code_limits(self) -> jnp.iinfo | jnp.finfo:
        return jnp.iinfo(self.code_type) if self.has_integer_codes else jnp.finfo(self.code_type)


FLOAT32 = WeightFormat("float32", code_type="float32")
BFLOAT16 = WeightFormat("bfloat16", code_type="bfloat16")
FLOAT16 = WeightFormat("float16", code_type="float16")
INT8 = WeightFormat("int8", code_type="int8", scale_type="float32")
FP8 = WeightFormat("fp8", code_type="float8_e4m3fn", scale_type="float32")
# With zero points in sixteenths, a code minus its zero point is exact in bfloat16.
INT4 = WeightFormat("int4", code_type="uint4", scale_type="float16", group_size=32, offset=ZeroPoint("uint8", 1 / 16))

FORMATS = {format.name: format for format in (FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP8)}
FLOAT_FORMATS = {name: format for name, format in FORMATS.items() if not format.is_quantized}
