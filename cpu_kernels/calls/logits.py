"""The kernels of logits.h."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from pallasite.cpu_kernels.library import Library


def argmax(library: Library, scores: Float32[Array, "rows vocab"]) -> Int[Array, "rows"]:
    return jax.ffi.ffi_call(library.target("argmax"), jax.ShapeDtypeStruct((len(scores),), np.int32))(scores)


def all_finite(library: Library, logits: Float32[Array, "rows vocab"]) -> Bool[Array, "rows"]:
    return jax.ffi.ffi_call(library.target("all_finite"), jax.ShapeDtypeStruct((len(logits),), bool))(logits)
