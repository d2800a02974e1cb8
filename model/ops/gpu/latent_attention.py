"""Latent attention on a GPU. A kernel attends; XLA multiplies by each head's weights, and writes the cache."""

import jax.numpy as jnp

from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.gpu.attention import addressable
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.model.ops.reference.latent_attention import AbsorbedQueries, Latents
from pallasite.pallas_kernels.triton import latent_attention as triton_latents


def attend(kernels: KernelSet, queries: AbsorbedQueries, pages: KVPages, batch: FlatBatch, scale: float) -> Latents:
    """The heads of one token fill a tile, so a prompt's tokens attend one by one, as decoded ones do."""
    assert addressable(len(pages.keys), pages) == len(pages.keys), "the kernels cannot address a pool of this size"
    lengths = jnp.where(batch.token_pages >= 0, batch.positions + 1, 0)
    return triton_latents.attend(
        queries.latent,
        queries.rotary,
        tuple(pages),
        lengths,
        batch.sequence_ids,
        batch.page_table,
        scale=scale,
        tile=kernels.generation.latent_attention,
        target=kernels.target,
    )
