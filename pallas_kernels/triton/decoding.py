"""How the Triton kernels turn one chunk of packed weights into floats, in any format."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int, UInt16

from pallasite.pallas_kernels.conversions import fp8_to_float
from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Mask, Ref
from pallasite.pallas_kernels.weight_decoding import SHRINK, decode, decode_ptx
from pallasite.pallas_kernels.weight_layout import CHUNK, LANES, Format, KernelWeights, fields_in_word

ByOutput = Float[Array, "outputs"]
NUMBER_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "uint8": 8, "e4m3": 8, "e8m0": 8}


class Chunk(NamedTuple):
    """Where some outputs' weights for one chunk of inputs are, in the general layout."""

    weights: KernelWeights
    expert: Any
    step: Array
    output: Int[Array, "outputs"]
    mask: Mask
    format: Format

    def scales(self) -> list[ByOutput]:
        """One for each group of the chunk."""
        return self._by_group(self.weights.scales, self.format.scale_type, self.weights.block_scales)

    def zeros(self) -> list[ByOutput]:
        return self._by_group(self.weights.zeros, self.format.offset.dtype, self.weights.block_zeros)

    def high_bits(self) -> Int[Array, "outputs lanes"]:
        """The second plane of the codes, with the chunk's first field lowest."""
        chunks_in_word = 2 // self.format.planes[1]
        index = (self.expert, lax.div(self.step, chunks_in_word), self.output[:, None], jnp.arange(LANES)[None])
        words = access.load(self.weights.high_codes, index, None if self.mask is None else self.mask[:, None])
        return words.astype(jnp.int32) >> 4 * lax.rem(self.step, chunks_in_word)

    def _by_group(self, ref: Ref, number_type: Any, factors_ref: Ref) -> list[ByOutput]:
        numbers = self._numbers(ref, number_type, self.format.group_size)
        if factors_ref is None:
            return numbers
        factors = self._numbers(factors_ref, self.format.block.dtype, self.format.block.size)
        return [number * factors[index * len(factors) // len(numbers)] for index, number in enumerate(numbers)]

    def _numbers(self, ref: Ref, number_type: str, span: int | None) -> list[ByOutput]:
        """Those of the chunk, where one serves `span` inputs, or the whole row."""
        bits = NUMBER_BITS[number_type]
        count, in_word = max(1, CHUNK // span) if span else 1, 32 // bits
        first = lax.div(self.step * CHUNK, span) if span else jnp.int32(0)
        numbers = []
        for word_index in range(-(-count // in_word)):
            word = access.load(ref, (self.expert, lax.div(first, in_word) + word_index, self.output), self.mask)
            word = lax.bitcast_convert_type(word, jnp.int32)
            word = word >> bits * lax.rem(first, in_word) if count < in_word else word
            numbers += [_number(word >> bits * field, number_type) for field in range(min(count, in_word))]
        return numbers


def decode_general(chunk: Chunk, words: Array, dtype: Any, target: Target) -> Iterator[Float[Array, "outputs lanes"]]:
    """The weights of each field of a chunk's words."""
    format, lanes, shrink = chunk.format, words.shape[1], SHRINK[jnp.dtype(dtype).name]
    scales, zeros = chunk.scales(), chunk.zeros() if format.offset else None
    has_minimums = bool(format.offset) and not hasattr(format.offset, "step")
    high_bits = chunk.high_bits() if format.planes[1:] else None
    for field in range(fields_in_word(format)):
        first, last = field * lanes * len(scales) // CHUNK, ((field + 1) * lanes - 1) * len(scales) // CHUNK
        own = slice(first, last + 1)
        if format.code_type == "uint4" and first == last and not (format.levels or has_minimums):
            offset = zeros[first] if zeros else jnp.full_like(scales[first], format.center)
            grid = (offset / -shrink).astype(dtype), (scales[first] * shrink).astype(dtype)
            yield decode_field(words, grid, field, format, dtype, target)
        elif not (format.planes or zeros):
            factors = _spread([(scale * shrink).astype(dtype) for scale in scales[own]], lanes)
            yield decode_field(words, (), field, format, dtype, target) * factors
        else:
            levels = _levels(words.astype(jnp.int32), high_bits, field, format)
            if zeros and not has_minimums:
                levels -= _spread(zeros[own], lanes)
            weights = levels * _spread(scales[own], lanes)
            yield (weights - _spread(zeros[own], lanes) if zeros and has_minimums else weights).astype(dtype)


def decode_field(
    words: UInt16[Array, "outputs lanes"],
    per_row: tuple[Array, ...],
    field: int,
    format: Format,
    dtype: Any,
    target: Target,
) -> Float[Array, "outputs lanes"]:
    """`weight_decoding.decode`, in PTX where that can serve."""
    grid = tuple(jnp.broadcast_to(part[:, None], words.shape) for part in per_row)
    if target.interpret or dtype == jnp.float32:
        return decode(words, grid, field, format, dtype)
    [block] = plt.elementwise_inline_asm(
        decode_ptx(field, format, dtype),
        args=[words, *grid],
        constraints="=r,r" + ",r" * len(grid),
        pack=2,
        result_shape_dtypes=[jax.ShapeDtypeStruct(words.shape, dtype)],
    )
    return block


def _levels(words: Int[Array, "outputs lanes"], high_bits: Array | None, field: int, format: Format) -> Array:
    low, *high = format.planes or (8,)
    codes = words >> low * field & 2**low - 1
    if high_bits is not None:
        codes |= (high_bits >> high[0] * field & 2 ** high[0] - 1) << low
    if not format.levels:
        return _small_float(codes) - (format.center if format.planes else 128)
    if (step := format.level_step) is None:
        return _choose([jnp.float32(level) for level in format.levels], codes)
    # Four levels fit in a word as bytes, so three choices and a shift find any.
    as_bytes = bytes(int(level / step) + 128 for level in format.levels)
    quads = [jnp.int32(int.from_bytes(as_bytes[at : at + 4], "little", signed=True)) for at in range(0, 16, 4)]
    return (_small_float(_choose(quads, codes >> 2) >> 8 * (codes & 3) & 255) - 128) * step


def _choose(entries: Sequence[Array], index: Int[Array, "*shape"]) -> Array:
    """`entries[index]`, by halves, since Triton cannot index registers."""
    if len(entries) == 1:
        return entries[0]
    half = len(entries) // 2
    return jnp.where(index & half != 0, _choose(entries[half:], index), _choose(entries[:half], index))


def _spread(by_group: Sequence[ByOutput], lanes: int) -> Float[Array, "outputs _lanes"]:
    """The number of each lane's group."""
    group_of_lane = lax.div(jnp.arange(lanes), lanes // len(by_group))[None]
    return _choose([number[:, None] for number in by_group], group_of_lane)


def _small_float(integers: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """In the mantissa of 2**23, an unsigned integer is a float without a conversion, which is slow."""
    return lax.bitcast_convert_type(integers | 0x4B000000, jnp.float32) - 2.0**23


def _number(bits: Int[Array, "outputs"], number_type: str) -> ByOutput:
    """The value of a word's lowest bits."""
    match number_type:
        case "float16":
            return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)
        case "int8":
            return _small_float(bits & 255 ^ 128) - 128
        case "uint8":
            return _small_float(bits & 255)
        case "e4m3":
            return fp8_to_float(bits)
        case "e8m0":
            return lax.bitcast_convert_type((bits & 255) << 23, jnp.float32)
    return lax.bitcast_convert_type(bits << 32 - NUMBER_BITS[number_type], jnp.float32)
