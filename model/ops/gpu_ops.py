"""The ops on an NVIDIA GPU: which Pallas kernel serves a call, with which tile."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.attention import AttentionSpec, KVPages, Rotation
from pallasite.model.matrix import QUANTIZED_FORMATS, Matrix
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.pallas_kernels import packing
from pallasite.pallas_kernels.activation import FUNCTIONS
from pallasite.pallas_kernels.scores import Decodes, Scoring
from pallasite.pallas_kernels.tiles import GENERATIONS, AttentionTile, Generation, MatmulRule, MatmulTile, Target
from pallasite.pallas_kernels.triton import attention as triton_attention
from pallasite.pallas_kernels.triton import cache as triton_cache
from pallasite.pallas_kernels.triton import matmul as triton_matmul
from pallasite.pallas_kernels.triton import norm as triton_norm

TOKENS_ATTENDING_ALONE = 32  # up to this bucket, a second kernel for prefill costs more than it can save

_pack = jax.jit(packing.pack, static_argnames="format")
_unpack = jax.jit(packing.unpack, static_argnames=("format", "inputs"))


@dataclass(frozen=True)
class GpuOps(Ops):
    """Each op takes the fastest of its allowed back ends that fits the call, and plain XLA if there is none."""

    generation: Generation = GENERATIONS["ampere"]
    matmul_backends: tuple[str, ...] = ("triton",)
    attention_backends: tuple[str, ...] = ("triton",)  # Mosaic decodes only, so it needs Triton beside it
    interpret: bool = False

    @property
    def page_size(self) -> int:
        return 64

    def describe(self) -> str:
        matmul, attention = (
            " and ".join(name.capitalize() for name in backends) or "plain XLA"
            for backends in (self.matmul_backends, self.attention_backends)
        )
        mode = ", interpreted" if self.interpret else ""
        return f"Pallas for {self.generation.name.capitalize()}{mode} (matmul: {matmul}; attention: {attention})"

    def pack(self, matrix: Matrix) -> Matrix:
        if not self._is_packed(matrix):
            return super().pack(matrix)
        codes, scales, zeros = _pack(matrix.codes, matrix.scales, matrix.zeros, matrix.format)
        return replace(matrix, codes=codes, scales=scales, zeros=zeros)

    def unpack(self, matrix: Matrix) -> Matrix:
        if not self._is_packed(matrix):
            return matrix
        weights = packing.Weights(matrix.codes, matrix.scales, matrix.zeros)
        codes, scales, zeros = _unpack(weights, matrix.format, matrix.shape[-1])
        return replace(matrix, codes=codes, scales=scales, zeros=zeros)

    def lookup(self, matrix: Matrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        if not self._is_packed(matrix):
            return super().lookup(matrix, ids)
        zeros = None if matrix.zeros is None else matrix.zeros[:, ids]
        rows = Matrix(matrix.codes[:, ids], matrix.scales[..., ids], zeros, matrix.format, (len(ids), matrix.shape[-1]))
        return self.unpack(rows).dequantize(jnp.float32)

    def norm(
        self,
        x: Float[Array, "tokens *heads width"],
        scale: Float[Array, "*heads width"],
        bias: Float[Array, "*heads width"] | None,
        eps: float,
        centered: bool,
        batch: Batch,
    ) -> Float[Array, "tokens *heads width"]:
        if x.ndim > 2 or "triton" not in self.matmul_backends:
            return super().norm(x, scale, bias, eps, centered, batch)
        return triton_norm.norm(
            x, None, scale, bias, eps=eps, centered=centered, dtype=self.dtype, target=self._target
        )[1]

    def add_norm(
        self,
        x: Float[Array, "tokens width"],
        update: Float[Array, "*parts tokens width"],
        scale: Float[Array, "width"],
        bias: Float[Array, "width"] | None,
        eps: float,
        centered: bool,
        batch: Batch,
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "tokens width"]]:
        if "triton" not in self.matmul_backends:
            return super().add_norm(x, update, scale, bias, eps, centered, batch)
        parts = update.reshape(-1, *x.shape)
        return triton_norm.norm(
            x, parts, scale, bias, eps=eps, centered=centered, dtype=self.dtype, target=self._target
        )

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        parts = self._parts(x, matrix, batch, bias, activation)
        return reduce(jnp.add, list(parts))  # unlike a reduction, additions fuse into whatever reads them

    def linear_parts(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
    ) -> Float[Array, "*parts tokens outputs"]:
        parts = self._parts(x, matrix, batch, bias, None)
        return parts[0] if len(parts) == 1 else parts

    def _parts(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None,
        activation: Activation | None,
    ) -> Float[Array, "parts tokens _outputs"]:
        x = x.astype(self.dtype)
        gated = bool(activation and activation.gated)
        rule = self._matmul_rule(len(x), matrix, gated)
        if rule is None:
            x, matrix = self._expanded(x, matrix)
            return super().linear(x, matrix, batch, bias, activation)[None]
        if activation and not (rule.tile.fuses_activation and activation.function in FUNCTIONS):
            return self.activate(self.linear(x, matrix, batch, bias), activation, batch)[None]
        tile = self._fit_matmul(rule.tile, matrix.format, gated)
        options: Any = {"format": matrix.format, "activation": activation, "tile": tile, "target": self._target}
        if rule.backend == "mosaic":
            from pallasite.pallas_kernels.mosaic.matmul import matmul

            return matmul(x, _weights(matrix), bias, **options)
        return triton_matmul.matmul(x, _weights(matrix), bias, batch.live_rows, **options)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Matrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        if not self.matmul_backends:
            return super().grouped_linear(x, matrices, batch)
        few, many = self.generation.experts
        tile = self._fit_matmul(
            few if len(x) <= few.rows * len(batch.group_sizes) else many, matrices.format, gated=False
        )
        return triton_matmul.grouped_matmul(
            x.astype(self.dtype),
            _weights(matrices),
            batch.group_sizes,
            format=matrices.format,
            tile=tile,
            target=self._target,
        )

    def attention(
        self,
        qkv: Float[Array, "*parts tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        if not self.attention_backends:
            return super().attention(qkv, rotation, pages, batch, spec)
        assert addressable(len(pages.keys), pages) == len(pages.keys), "the kernels cannot address a pool of this size"
        parts = qkv.reshape(-1, *qkv.shape[-2:])
        queries, pool = triton_cache.rotate_and_write(
            parts, rotation, tuple(pages), batch.positions, batch.token_pages, dtype=self.dtype, target=self._target
        )
        scoring = Scoring(spec.heads // spec.kv_heads, spec.scale, spec.window, spec.soft_cap)
        options: Any = {"slopes": spec.own_slopes(), "scoring": scoring, "target": self._target}
        backend, tile = self._decode_rule(pages, spec)
        if backend == "mosaic":
            from pallasite.pallas_kernels.mosaic.attention import decode

            out = decode(queries, *pool[:2], _decodes(batch), scoring=scoring, tile=tile, target=self._target)
        else:
            out = triton_attention.decode(queries, pool, _decodes(batch), tile=tile, **options)
        if len(queries) > TOKENS_ATTENDING_ALONE:
            table = self.generation
            tile = self._fit_attention(table.prefill if pages.key_scales is None else table.prefill_8_bit, pages)
            layout = batch.query_starts, batch.context_lengths, batch.page_table
            out = triton_attention.prefill(out, queries, pool, *layout, tile=tile, **options)
        return out.reshape(len(queries), -1), KVPages(*pool)

    @property
    def _target(self) -> Target:
        return (
            self.generation.target._replace(interpret=True, overlap=False) if self.interpret else self.generation.target
        )

    def _is_packed(self, matrix: Matrix) -> bool:
        return bool(self.matmul_backends) and matrix.format in QUANTIZED_FORMATS

    def _expanded(self, x: Float[Array, "tokens inputs"], matrix: Matrix) -> tuple[Array, Matrix]:
        if not self._is_packed(matrix):
            return x, matrix
        x, matrix = lax.optimization_barrier((x, matrix))  # or XLA may expand every layer's weights at once
        expand = partial(triton_matmul.expand, format=matrix.format, inputs=x.shape[1], target=self._target)
        return x, Matrix.of(expand(_weights(matrix), dtype=jnp.dtype(self.dtype)))

    def _matmul_rule(self, rows: int, matrix: Matrix, gated: bool) -> MatmulRule | None:
        outputs, inputs = matrix.shape
        for rule in self.generation.matmul:
            if rule.backend not in self.matmul_backends or matrix.format not in rule.formats or rows > rule.most_rows:
                continue
            whole_tiles = outputs % (rule.tile.outputs * (1 + gated)) == 0 and inputs % rule.tile.depth == 0
            readable = self.dtype != "float32" and matrix.format in (self.dtype, *QUANTIZED_FORMATS)
            if rule.backend == "triton" or (whole_tiles and readable):
                return rule
        return None

    def _decode_rule(self, pages: KVPages, spec: AttentionSpec) -> tuple[str, AttentionTile]:
        suits_mosaic = (
            pages.keys.dtype == self.dtype != "float32"
            and spec.head_size % 64 == 0
            and spec.heads // spec.kv_heads <= 64
            and spec.alibi_slopes is None
        )
        return next(
            (backend, self._fit_attention(tile, pages))
            for backend, tile in self.generation.decode
            if backend in self.attention_backends and (backend == "triton" or suits_mosaic)
        )

    def _fit_matmul(self, tile: MatmulTile, format: str, gated: bool) -> MatmulTile:
        """The table's tile, with no more stages than shared memory holds."""
        weight = 2 / packing.FIELDS[format] if format in packing.FIELDS else jnp.dtype(format).itemsize
        stage = tile.depth * (tile.outputs * (1 + gated) * weight + tile.rows * jnp.dtype(self.dtype).itemsize)
        return tile._replace(stages=max(1, min(tile.stages, int(0.9 * self.generation.shared_bytes / stage))))

    def _fit_attention(self, tile: AttentionTile, pages: KVPages) -> AttentionTile:
        """The table's tile is for heads of up to 256 bytes. Wider ones take fewer rows and stages."""
        width = (1 << (pages.keys.shape[3] - 1).bit_length()) * max(
            jnp.dtype(self.dtype).itemsize, pages.keys.dtype.itemsize
        )
        if width <= 256:
            return tile
        rows = max(16, tile.rows * 256 // width)
        room = (self.generation.shared_bytes - rows * width) // (2 * self.page_size * width)
        return tile._replace(rows=rows, stages=max(1, min(tile.stages, room)))


def addressable(count: int, like: KVPages) -> int:
    """How many of `count` pages the kernels can reach.

    Pallas indexes arrays of up to 4 GiB with signed 32-bit offsets, which overflow on one-byte elements past 2 GiB.
    """
    page = like.keys.size // len(like.keys)
    return 2**31 // page if like.keys.dtype.itemsize == 1 and 2**31 < count * page <= 2**32 else count


def _weights(matrix: Matrix) -> packing.Weights:
    weights = packing.Weights(matrix.codes, matrix.scales, matrix.zeros)
    return weights if len(matrix.shape) == 3 else jax.tree.map(lambda part: part[None], weights)


def _decodes(batch: FlatBatch) -> Decodes:
    """Every token of a small bucket; in a larger one, the sequences that have a single token."""
    tokens = len(batch.positions)
    if tokens <= TOKENS_ATTENDING_ALONE:
        lengths = jnp.where(batch.token_pages >= 0, batch.positions + 1, 0)
        return Decodes(jnp.arange(tokens), lengths, batch.page_table[batch.sequence_ids])
    lengths = jnp.where(jnp.diff(batch.query_starts) == 1, batch.context_lengths, 0)
    return Decodes(batch.query_starts[:-1], lengths, batch.page_table)
