"""The kernels of logits.h and draw.h."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Int32, UInt32

from pallasite.cpu_kernels.library import Library


def argmax(library: Library, scores: Float32[Array, "rows vocab"]) -> Int[Array, "rows"]:
    return jax.ffi.ffi_call(library.target("argmax"), jax.ShapeDtypeStruct((len(scores),), np.int32))(scores)


def draw(
    library: Library,
    scores: Float32[Array, "rows vocab"],
    key: UInt32[Array, "rows 2"],
    positions: Int32[Array, "rows"],
    temperature: Float32[Array, "rows"],
    min_p: Float32[Array, "rows"],
    top_k: Int32[Array, "rows"],
    top_p: Float32[Array, "rows"],
) -> Int[Array, "rows"]:
    call = jax.ffi.ffi_call(library.target("draw"), jax.ShapeDtypeStruct((len(scores),), np.int32))
    return call(scores, key, positions, temperature, min_p, top_k, top_p)


def all_finite(library: Library, logits: Float32[Array, "rows vocab"]) -> Bool[Array, "rows"]:
    return jax.ffi.ffi_call(library.target("all_finite"), jax.ShapeDtypeStruct((len(logits),), bool))(logits)
