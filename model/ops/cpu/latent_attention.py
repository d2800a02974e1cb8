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
    values, pool = _call(library, inputs, None, up, rotation, pages, batch, spec)
    return values, KVPages(*pool)


def shifted_latent_attention(
    library: Library,
    inputs: LatentInputs,
    shifts: Float[Array, "heads tokens rank"],
    up: Matrix,
    rotation: Rotation,
    pages: KVPages,
    batch: FlatBatch,
    spec: LatentSpec,
) -> tuple[Float[Array, "tokens heads*value"], Float[Array, "heads tokens rank"], KVPages]:
    values, (*pool, attended) = _call(library, inputs, shifts, up, rotation, pages, batch, spec)
    return values, attended, KVPages(*pool)


def _call(
    library: Library,
    inputs: LatentInputs,
    shifts: Float[Array, "heads tokens rank"] | None,
    up: Matrix,
    rotation: Rotation,
    pages: KVPages,
    batch: FlatBatch,
    spec: LatentSpec,
) -> tuple[Float[Array, "tokens heads*value"], list[Array]]:
    return kernels.latent_attention(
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
        shifts=shifts,
    )
