"""The layout of quantized weights on a GPU.

Inputs are cut into chunks of 128. A chunk's codes are uint16 words of two or four fields, and field f of all its
words is the f-th run of consecutive inputs. So one mask turns a tile of words into a tile of weights, in the very
registers that the tensor cores read, and a field of 4-bit codes is exactly one group of 32.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

CHUNK = 128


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
    def is_quantized(self) -> bool: ...


class KernelWeights(NamedTuple):
    """Matrices as the kernels read them. A kernel's have an axis of experts before these, even where there is one.

    | format         | codes                       | scales                            | zeros                        |
    |----------------|-----------------------------|-----------------------------------|------------------------------|
    | floats         | `[outputs, inputs]`         |                                   |                              |
    | 8-bit, by row  | u16 `[chunks, outputs, 64]` | float32 `[outputs]`               |                              |
    | 4-bit, grouped | u16 `[chunks, outputs, 32]` | f16 pairs `[chunks * 2, outputs]` | u8 quads `[chunks, outputs]` |
    """

    codes: Any
    scales: Any = None
    zeros: Any = None

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]


def fields_in_word(format: Format) -> int:
    return 16 // format.code_bits if format.is_quantized else 1


def has_row_scales(format: Format) -> bool:
    """Such scales multiply the finished sums. A group's scale is applied while its codes are decoded."""
    return format.is_quantized and not format.group_size


def pack(codes: Array, scales: Array, zeros: Array | None, format: Format) -> KernelWeights:
    """From the arrays of a quantized matrix in the plain layout."""
    match format.code_bits, format.group_size, format.scale_type:
        case 8, None, "float32" if zeros is None:
            return _pack_bytes(codes, scales, format)
        case 4, 32, "float16" if zeros is not None and zeros.dtype == jnp.uint8:
            return _pack_nibbles(codes, scales, zeros)
    raise NotImplementedError(f"the GPU kernels have no layout for weights in {format.name}")


def unpack(weights: KernelWeights, format: Format, inputs: int) -> dict[str, Array]:
    """Undo `pack`, exactly. The arrays have the names of its arguments."""
    return _unpack_bytes(weights, format, inputs) if has_row_scales(format) else _unpack_nibbles(weights, inputs)


def take_outputs(weights: KernelWeights, ids: Array) -> KernelWeights:
    """Some rows of one packed matrix."""
    zeros = None if weights.zeros is None else weights.zeros[:, ids]
    return KernelWeights(weights.codes[:, ids], weights.scales[..., ids], zeros)


def _pack_bytes(codes: Array, scales: Array, format: Format) -> KernelWeights:
    chunks = _cut(lax.bitcast_convert_type(codes, jnp.uint8), CHUNK) ^ _sign_flip(format)
    words = _join_fields(_cut(chunks, CHUNK // 2), 8, jnp.uint16)
    return KernelWeights(words.swapaxes(-2, -3), scales[..., 0])


def _unpack_bytes(weights: KernelWeights, format: Format, inputs: int) -> dict[str, Array]:
    words = weights.codes.swapaxes(-2, -3)
    flipped = _split_fields(words, 8, jnp.uint8).reshape(*words.shape[:-2], -1)[..., :inputs]
    codes = lax.bitcast_convert_type(flipped ^ _sign_flip(format), jnp.dtype(format.code_type))
    return {"codes": codes, "scales": weights.scales[..., None]}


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
    return ((words[..., None, :] >> shifts) & (2**bits - 1)).astype(dtype)
