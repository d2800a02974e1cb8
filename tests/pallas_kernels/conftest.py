"""Tests that use `strays` are bounds-checked: the Triton interpreter alone clamps or drops a stray index."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import pytest

from pallasite.pallas_kernels.triton import access


@pytest.fixture(scope="module")
def recorded_strays() -> Iterator[list[tuple[int, ...]]]:
    shapes: list[tuple[int, ...]] = []
    load, store = access.load, access.store

    def check(ref: Any, index: tuple[Any, ...], mask: Any) -> None:
        outside, shape = jnp.array(False), ref.shape
        for part, size in zip(index, shape, strict=True):
            outside |= (part < 0) | (part >= size)
        stray = jnp.any(outside if mask is None else outside & mask)
        jax.lax.cond(stray, lambda: jax.debug.callback(lambda: shapes.append(shape)), lambda: None)

    def checked_load(ref: Any, index: tuple[Any, ...], mask: Any = None) -> jax.Array:
        check(ref, index, mask)
        return load(ref, index, mask)

    def checked_store(ref: Any, index: tuple[Any, ...], value: jax.Array, mask: Any = None) -> None:
        check(ref, index, mask)
        store(ref, index, value, mask)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(access, "load", checked_load)
        patch.setattr(access, "store", checked_store)
        jax.clear_caches()  # a kernel that was traced earlier has no checks
        yield shapes
    jax.clear_caches()


@pytest.fixture
def strays(recorded_strays: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """The shapes of arrays that were accessed out of bounds."""
    recorded_strays.clear()
    yield recorded_strays
    jax.effects_barrier()
    assert not recorded_strays
