"""The functions of quantizing.h. They fill contiguous arrays, and other threads run meanwhile."""

import ctypes
import functools

import numpy as np
from jaxtyping import Float, Float16, Float32, Shaped, UInt8

from pallasite.cpu_kernels import library
from pallasite.cpu_kernels.calls.products import INPUT_GROUP, NUMBER_TYPES

FLOAT_TYPES = ("float32", "bfloat16", "float16")


def can_read(weights: Float[np.ndarray, "*shape"]) -> bool:
    return weights.dtype.name in FLOAT_TYPES and _functions() is not None


def to_bytes(
    rows: Float[np.ndarray, "rows inputs"],
    importance: Float[np.ndarray, "inputs"] | None,
    stretches: Float32[np.ndarray, "stretches"],
    codes: Shaped[np.ndarray, "rows inputs"],
    scales: Float32[np.ndarray, "rows 1"],
) -> None:
    """To int8 or e4m3, by the type of `codes`. Given an `importance`, int8 tries each stretch of a row's scale."""
    functions, rows, to_fp8 = _functions(), np.ascontiguousarray(rows), codes.dtype != np.int8
    assert functions and codes.shape == rows.shape and len(scales) == len(rows)
    num_stretches = 0 if importance is None or to_fp8 else len(stretches)
    importance = np.full(rows.shape[1], 0 if importance is None else importance, np.float32)
    search = importance.ctypes.data, stretches.ctypes.data, num_stretches
    functions.pallasite_quantize_rows(
        *_typed(rows), *rows.shape, to_fp8, *search, codes.ctypes.data, scales.ctypes.data
    )


def to_int4(
    groups: Float[np.ndarray, "groups 32"],
    refits: int,
    codes: UInt8[np.ndarray, "groups 16"],
    scales: Float16[np.ndarray, "groups 1"],
    zeros: UInt8[np.ndarray, "groups 1"],
) -> None:
    functions, groups = _functions(), np.ascontiguousarray(groups)
    assert functions and groups.shape[1] == INPUT_GROUP and len(codes) == len(scales) == len(zeros) == len(groups)
    results = codes.ctypes.data, scales.ctypes.data, zeros.ctypes.data
    functions.pallasite_quantize_to_int4(*_typed(groups), len(groups), refits, *results)


def _typed(weights: np.ndarray) -> tuple[int, int]:
    return NUMBER_TYPES.index(weights.dtype.name), weights.ctypes.data


@functools.cache
def _functions() -> ctypes.CDLL | None:
    try:
        functions = library.open_build(library.fastest_instruction_set())
    except library.UnavailableError:
        return None
    address, count, word = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32
    rows = word, address, count, count
    search = address, address, count
    functions.pallasite_quantize_rows.argtypes = (*rows, ctypes.c_bool, *search, address, address)
    functions.pallasite_quantize_to_int4.argtypes = [word, address, count, word, address, address, address]
    functions.pallasite_quantize_rows.restype = functions.pallasite_quantize_to_int4.restype = None
    return functions
