"""Latent attention on the native kernel."""

import jax
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls import latent as kernels
from pallasite.cpu_kernels.library import Library
from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec


def latent_attention(
    library: Library,
    inputs: LatentInputs,
    up: Matrix,
    rotation: Rotation,
    pages: KVPages,
    batch: FlatBatch,
    spec: LatentSpec,
) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
    attended, pool = kernels.latent_attention(
        library,
        inputs.queries,
        inputs.latents,
        inputs.rotary_keys,
        up.values,
        jax.tree.leaves(pages),
        cos=rotation.cos,
        sin=rotation.sin,
        positions=batch.positions,
        token_pages=batch.token_pages,
        query_starts=batch.query_starts,
        page_table=batch.page_table,
        heads=spec.heads,
        value_size=spec.value_size,
        scale=spec.scale,
        interleaved=spec.interleaved,
    )
    return attended, KVPages(*pool)
