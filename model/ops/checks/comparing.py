"""How far a result lies from the reference's, and how far it may."""

import jax
import numpy as np
from jax.typing import ArrayLike

# The largest error of a row, relative to its size: a few roundings of the activations' dtype.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


def row_error(got: ArrayLike, expected: ArrayLike) -> float:
    """The worst row's relative error; infinite if there is a NaN."""
    got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
    errors = np.linalg.norm(got - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def host_device() -> jax.Device | None:
    """The reference compiles far sooner for the CPU than for a GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None
