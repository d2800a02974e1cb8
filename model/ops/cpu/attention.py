"""Pages in the native kernels' layout, and attention over them."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls import attention as kernels
from pallasite.cpu_kernels.calls.buffers import allocate
from pallasite.cpu_kernels.library import Library
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, KVShape, Rotation
from pallasite.model.ops.batch import FlatBatch

PAGE_SIZE = kernels.PAGE_SIZE


def new_pages(library: Library, count: int, shape: KVShape, cache_dtype: str) -> KVPages:
    """Keys are transposed within a page, and values are padded to whole panels."""
    cache_type = kernels.CACHE_TYPES[cache_dtype]
    value_width = shape.head_size + -shape.head_size % library.panel_width
    slots = (count, shape.kv_heads, PAGE_SIZE)
    new_array = partial(allocate, library, fills_in_order=True)  # the pool hands out unused pages from the first on
    keys = new_array((count, shape.kv_heads, shape.head_size, PAGE_SIZE), cache_type.keys)
    values = new_array((*slots, value_width), cache_type.values)
    if not cache_type.has_scales:
        return KVPages(keys, values)
    return KVPages(keys, values, new_array(slots, np.float32), new_array(slots, np.float32))


def attention(
    library: Library,
    qkv: Float[Array, "tokens fused"],
    rotation: Rotation | None,
    pages: KVPages,
    batch: FlatBatch,
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None = None,
) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
    attended, pool = kernels.attention(
        library,
        qkv,
        jax.tree.leaves(pages),
        cos=rotation.cos if rotation else None,
        sin=rotation.sin if rotation else None,
        slopes=spec.own_slopes(),
        sinks=sinks,
        positions=batch.positions,
        token_pages=batch.token_pages,
        query_starts=batch.query_starts,
        page_table=batch.page_table,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        scale=spec.scale,
        window=spec.window,
        soft_cap=spec.soft_cap,
    )
    return attended, KVPages(*pool)
