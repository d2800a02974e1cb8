"""Layers whose pages have different shapes, in the same arrays of the pool.

A page id is reserved in every array, so an array for each shape would leave all but one of them unused at that id.
Instead the arrays have one common shape, and a layer sees each of their pages as one or more of its own.
The attention ops get the arrays as they are, because XLA on a CPU copies an array that is reshaped and then updated.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp

from pallasite.model.ops.attention_types import KVShape
from pallasite.model.ops.batch import FlatBatch

UNPADDED_HEAD = 32  # no back end pads a head whose size is a multiple of this


def elements(shape: KVShape) -> int:
    return shape.kv_heads * shape.head_size


def common_shape(shapes: Collection[KVShape]) -> KVShape | None:
    """Of a page that holds a whole number of pages of each of these shapes, if there are several and one does."""
    if len(set(shapes)) < 2:
        return None
    size = max(map(elements, shapes))
    head_size = min(shape.head_size for shape in shapes)  # the most heads, since 8-bit codes have a scale for each
    if head_size % UNPADDED_HEAD or any(size % elements(shape) or shape.head_size % head_size for shape in shapes):
        return None
    return KVShape(size // head_size, head_size)


class PageView(NamedTuple):
    """Each page of the array is `parts` pages of the layer's, which has the one numbered `part`."""

    part: int
    parts: int

    def batch(self, batch: FlatBatch) -> FlatBatch:
        token_pages = jnp.where(batch.token_pages < 0, batch.token_pages, batch.token_pages * self.parts + self.part)
        return batch._replace(token_pages=token_pages, page_table=batch.page_table * self.parts + self.part)
