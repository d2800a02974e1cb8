"""The layout of quantized weights on a GPU.

Inputs are cut into chunks of 128. A chunk's codes are uint16 words of two or four fields, and field f of all its
words is the f-th run of consecutive inputs. So one mask turns a tile of words into a tile of weights, in the very
registers that the tensor cores read, and a field of 4-bit codes is exactly one group of 32.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

CHUNK = 128
LANES = 32  # words in a chunk of codes narrower than a byte


class Format(Protocol):
    """What the kernels read of `model.formats`'s `WeightFormat`, which lies above them and cannot be imported."""

    @property
    def name(self) -> str: ...
    @property
    def code_type(self) -> str: ...
    @property
    def code_bits(self) -> int: ...
    @property
    def scale_type(self) -> str | None: ...
    @property
    def group_size(self) -> int | None: ...
    @property
    def offset(self) -> Any: ...
    @property
    def center(self) -> int: ...
    @property
    def levels(self) -> tuple[float, ...] | None: ...
    @property
    def block(self) -> Any: ...
    @property
    def planes(self) -> tuple[int, ...]: ...
    @property
    def level_step(self) -> float | None: ...
    @property
    def is_quantized(self) -> bool: ...
    def row_arrays(self, inputs: int) -> dict[str, Any]: ...


class KernelWeights(NamedTuple):
    """Matrices as the kernels read them. A kernel's have an axis of experts before these, even where there is one.

    | format         | codes                       | scales                            | zeros                        |
    |----------------|-----------------------------|-----------------------------------|------------------------------|
    | floats         | `[outputs, inputs]`         |                                   |                              |
    | 8-bit, by row  | u16 `[chunks, outputs, 64]` | float32 `[outputs]`               |                              |
    | 4-bit, grouped | u16 `[chunks, outputs, 32]` | f16 pairs `[chunks * 2, outputs]` | u8 quads `[chunks, outputs]` |

    Every other format has the general layout. Its codes are `[chunks, outputs, lanes]` too, with a word for each plane
    of their bits; a plane of one bit has a byte for two chunks. Its other arrays are uint32 `[words, outputs]`.
    """

    codes: Any
    scales: Any = None
    zeros: Any = None
    high_codes: Any = None
    block_scales: Any = None
    block_zeros: Any = None

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]


def fields_in_word(format: Format) -> int:
    return 1 if not format.is_quantized else 2 if format.code_bits == 8 else 4


def has_general_layout(format: Format) -> bool:
    return bool(format.group_size) and format.name != "int4"


def tile_code_type(format: Format) -> str:
    """The type of codes whose tiles serve a format."""
    return "uint4" if format.planes else format.code_type


def has_row_scales(format: Format) -> bool:
    """Such scales multiply the finished sums. A group's scale is applied while its codes are decoded."""
    return format.is_quantized and not format.group_size


def pack(arrays: dict[str, Array], format: Format) -> KernelWeights:
    """From the arrays of a quantized matrix in the plain layout."""
    if has_general_layout(format):
        return _pack_general(arrays, format)
    if has_row_scales(format):
        return KernelWeights(_pack_bytes(arrays["codes"], format), arrays["scales"][..., 0])
    return _pack_nibbles(**arrays)


def unpack(weights: KernelWeights, format: Format, inputs: int) -> dict[str, Array]:
    """Undo `pack`, exactly."""
    if has_general_layout(format):
        return _unpack_general(weights, format, inputs)
    if has_row_scales(format):
        return {"codes": _unpack_bytes(weights.codes, format)[..., :inputs], "scales": weights.scales[..., None]}
    return _unpack_nibbles(weights, inputs)


def take_outputs(weights: KernelWeights, ids: Array) -> KernelWeights:
    """Some rows of one packed matrix."""
    return jax.tree.map(lambda array: array[ids] if array.ndim == 1 else array[:, ids], weights)


def _pack_general(arrays: dict[str, Array], format: Format) -> KernelWeights:
    codes, padded = arrays["codes"], _padded_row(format, arrays["codes"].shape[-1] * 8 // format.code_bits)
    numbers = {name: _pack_numbers(array, padded[name].length) for name, array in arrays.items() if name != "codes"}
    if not format.planes:
        return KernelWeights(_pack_bytes(codes, format), **numbers)
    runs = _cut(codes, LANES * format.code_bits // 8)
    planes = jnp.split(runs, [LANES * format.planes[0] // 8], -1)
    low, *high = (_pack_plane(plane, bits) for plane, bits in zip(planes, format.planes, strict=False))
    return KernelWeights(low, high_codes=high[0] if high else None, **numbers)


def _unpack_general(weights: KernelWeights, format: Format, inputs: int) -> dict[str, Array]:
    layout = format.row_arrays(inputs)
    arrays = {
        name: _unpack_numbers(getattr(weights, name), row.dtype) for name, row in layout.items() if name != "codes"
    }
    if format.planes:
        runs = layout["codes"].length * 8 // format.code_bits // LANES
        words = zip((weights.codes, weights.high_codes), format.planes, strict=False)
        planes = jnp.concatenate([_unpack_plane(plane, bits)[..., :runs, :] for plane, bits in words], -1)
        arrays["codes"] = planes.reshape(*planes.shape[:-2], -1)
    else:
        arrays["codes"] = _unpack_bytes(weights.codes, format)
    return {name: arrays[name][..., : row.length] for name, row in layout.items()}


def _padded_row(format: Format, inputs: int) -> dict[str, Any]:
    return format.row_arrays(inputs + -inputs % CHUNK)


def _pack_plane(plane: Shaped[Array, "*rows runs bytes"], bits: int) -> Array:
    """A run of the plain layout becomes a field of a word."""
    runs = _split_fields(plane, bits, jnp.uint8).reshape(*plane.shape[:-2], -1)
    dtype = jnp.dtype(jnp.uint16 if bits == 4 else jnp.uint8)
    fields = _cut(_cut(runs, LANES * 8 * dtype.itemsize // bits), LANES)
    return _join_fields(fields, bits, dtype).swapaxes(-2, -3)


def _unpack_plane(words: Array, bits: int) -> Shaped[Array, "*rows runs bytes"]:
    runs = _split_fields(words.swapaxes(-2, -3), bits, jnp.uint8)
    return _join_fields(runs.reshape(*runs.shape[:-3], -1, 8 // bits, LANES * bits // 8), bits, jnp.uint8)


def _pack_numbers(numbers: Shaped[Array, "*rows groups"], length: int) -> Array:
    """Only loads of four bytes or more run ahead of the products, so smaller numbers share a word."""
    size = numbers.dtype.itemsize
    bits = _cut(lax.bitcast_convert_type(numbers, jnp.dtype(f"u{size}")), length)[..., 0, :]
    return _join_fields(_cut(bits, 4 // size)[..., None], 8 * size, jnp.uint32)[..., 0].mT


def _unpack_numbers(words: Array, dtype: Any) -> Shaped[Array, "*rows groups"]:
    bits = _split_fields(words.mT[..., None], 8 * dtype.itemsize, jnp.dtype(f"u{dtype.itemsize}"))
    return lax.bitcast_convert_type(bits.reshape(*bits.shape[:-3], -1), dtype)


def _pack_bytes(codes: Array, format: Format) -> Array:
    chunks = _cut(lax.bitcast_convert_type(codes, jnp.uint8), CHUNK) ^ _sign_flip(format)
    return _join_fields(_cut(chunks, CHUNK // 2), 8, jnp.uint16).swapaxes(-2, -3)


def _unpack_bytes(words: Array, format: Format) -> Array:
    fields = _split_fields(words.swapaxes(-2, -3), 8, jnp.uint8)
    flipped = fields.reshape(*fields.shape[:-3], -1)
    return lax.bitcast_convert_type(flipped ^ _sign_flip(format), jnp.dtype(format.code_type))


def _sign_flip(format: Format) -> Array:
    """Signed integers are stored 128 higher, because a kernel decodes a masked field as an unsigned number."""
    return jnp.uint8(128 if format.code_type == "int8" else 0)


def _pack_nibbles(codes: Array, scales: Array, zeros: Array) -> KernelWeights:
    groups = _cut(_cut(codes, CHUNK // 2), 16)  # byte j of a group holds its inputs j and j + 16
    words = _join_fields(jnp.concatenate([groups & 15, groups >> 4], -1), 4, jnp.uint16)
    scale_bits = _cut(lax.bitcast_convert_type(scales, jnp.uint16), 4).reshape(*scales.shape[:-1], -1, 2, 1)
    return KernelWeights(
        codes=words.swapaxes(-2, -3),
        scales=_join_fields(scale_bits, 16, jnp.uint32)[..., 0].mT,
        zeros=_join_fields(_cut(zeros, 4)[..., None], 8, jnp.uint32)[..., 0].mT,
    )


def _unpack_nibbles(weights: KernelWeights, inputs: int) -> dict[str, Array]:
    words = weights.codes.swapaxes(-2, -3)
    rows, groups = words.shape[:-2], -(-inputs // 32)
    low, high = jnp.split(_split_fields(words, 4, jnp.uint8), 2, -1)
    scale_bits = _split_fields(weights.scales.mT[..., None], 16, jnp.uint16).reshape(*rows, -1)
    return {
        "codes": (low | high << 4).reshape(*rows, -1)[..., : groups * 16],
        "scales": lax.bitcast_convert_type(scale_bits[..., :groups], jnp.float16),
        "zeros": _split_fields(weights.zeros.mT[..., None], 8, jnp.uint8).reshape(*rows, -1)[..., :groups],
    }


def _cut(x: Shaped[Array, "*rows length"], size: int) -> Shaped[Array, "*rows runs size"]:
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _join_fields(fields: Shaped[Array, "*rows fields lanes"], bits: int, dtype: Any) -> Shaped[Array, "*rows lanes"]:
    shifts = jnp.arange(fields.shape[-2], dtype=dtype)[:, None] * bits
    return (fields.astype(dtype) << shifts).sum(-2, dtype=dtype)


def _split_fields(words: Shaped[Array, "*rows lanes"], bits: int, dtype: Any) -> Shaped[Array, "*rows fields lanes"]:
    shifts = jnp.arange(0, words.dtype.itemsize * 8, bits, dtype=words.dtype)[:, None]
    return ((words[..., None, :] >> shifts) & words.dtype.type(2**bits - 1)).astype(dtype)
