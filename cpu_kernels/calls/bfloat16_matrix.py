"""The functions of bfloat16_matrix.h."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int, UInt8

from pallasite.cpu_kernels.library import Library

SHRUNK_SHARE = 12 / 16


def share_read(library: Library, may_round: bool) -> float:
    """How much of a trained matrix's bytes a product reads."""
    return SHRUNK_SHARE if _declared(library).pallasite_shrinks_bfloat16(may_round) else 1.0


def pack(
    library: Library,
    weights: BFloat16[np.ndarray, "*experts outputs inputs"],
    may_round: bool,
    into: UInt8[np.ndarray, "*experts panels bytes"],
) -> None:
    *experts, outputs, inputs = weights.shape
    has_room = into.shape[:-1] == (*experts, -(-outputs // library.panel_width))
    assert weights.dtype == jnp.bfloat16 and has_room and into.shape[-1] > 2 * inputs * library.panel_width
    pack_one = _declared(library).pallasite_pack_bfloat16
    for expert in np.ndindex(*experts):
        own = np.ascontiguousarray(weights[expert])
        pack_one(own.ctypes.data, outputs, inputs, may_round, into[expert].ctypes.data)


def unpack(
    library: Library, panels: UInt8[np.ndarray, "*experts panels bytes"], shape: tuple[int, ...]
) -> BFloat16[np.ndarray, "*experts outputs inputs"]:
    outputs, inputs = shape[-2:]
    weights, ids = np.empty(shape, jnp.bfloat16), np.arange(outputs, dtype=np.int32)
    read_rows = _declared(library).pallasite_read_bfloat16_rows
    for expert in np.ndindex(shape[:-2]):
        read_rows(panels[expert].ctypes.data, outputs, inputs, ids.ctypes.data, outputs, weights[expert].ctypes.data)
    return weights


def rows(
    library: Library, panels: UInt8[Array, "panels bytes"], shape: tuple[int, ...], ids: Int[Array, "rows"]
) -> Float32[Array, "rows inputs"]:
    outputs, inputs = shape
    result = jax.ShapeDtypeStruct((len(ids), inputs), np.uint16)
    call = jax.ffi.ffi_call(library.target("bfloat16_rows"), result, vmap_method="sequential")
    bits = call(panels, ids.astype(np.int32), outputs=np.int64(outputs))
    return lax.bitcast_convert_type(bits.astype(np.uint32) << 16, np.float32)


@functools.cache
def _declared(library: Library) -> ctypes.CDLL:
    functions, address, count = library.functions, ctypes.c_void_p, ctypes.c_int64
    functions.pallasite_shrinks_bfloat16.argtypes = [ctypes.c_bool]
    functions.pallasite_shrinks_bfloat16.restype = ctypes.c_bool
    functions.pallasite_pack_bfloat16.argtypes = [address, count, count, ctypes.c_bool, address]
    functions.pallasite_read_bfloat16_rows.argtypes = [address, count, count, address, count, address]
    functions.pallasite_pack_bfloat16.restype = functions.pallasite_read_bfloat16_rows.restype = None
    return functions
