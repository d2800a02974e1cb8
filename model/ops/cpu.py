"""The ops on the native CPU kernels."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels import calls, panels
from pallasite.cpu_kernels.library import Library
from pallasite.model.attention import CACHE_DTYPES, LARGEST_CACHE_CODE, AttentionSpec, KVPages, Rotation
from pallasite.model.matrix import Matrix
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.reference import Activation, Ops

CODE_TYPES = {**CACHE_DTYPES, "int4": np.uint8}
CODE_WORDS = dict.fromkeys(CODE_TYPES, 4) | {"float16": 2, "fp8": 1}
CACHE_TYPES = {"float32": np.float32, "float16": np.uint16, "int8": np.int8, "fp8": np.uint8}


@dataclass(frozen=True, kw_only=True)
class CpuOps(Ops):
    library: Library
    arena: panels.Arena = field(default_factory=panels.Arena, compare=False)

    @property
    def page_size(self) -> int:
        return calls.PAGE_SIZE

    @property
    def skips_padding(self) -> bool:
        return True

    def describe(self) -> str:
        return f"native CPU kernels ({self.library.instruction_set}, {self.library.threads} threads)"

    def pack(self, matrix: Matrix) -> Matrix:
        layout = self._layout(matrix)
        arrays = {name: np.asarray(getattr(matrix, name)) for name in layout.parts}
        if padding := layout.parts["codes"].items - matrix.codes.shape[-1]:
            arrays["codes"] = np.pad(arrays["codes"], [(0, 0)] * (len(matrix.shape) - 1) + [(0, padding)])
        packed = jax.device_put(layout.pack(arrays, self.arena), may_alias=True)
        return replace(matrix, codes=packed, scales=None, zeros=None)

    def unpack(self, matrix: Matrix) -> Matrix:
        return _plain(matrix, self._layout(matrix).unpack(np.asarray(matrix.codes), matrix.shape[-2]))

    def new_pages(self, count: int, spec: AttentionSpec, cache_dtype: str) -> KVPages:
        blocks, dtype = (count, spec.kv_heads), CACHE_TYPES[cache_dtype]
        value_width = spec.head_size + -spec.head_size % self.library.panel_width
        keys = calls.allocate(self.library, (*blocks, spec.head_size, self.page_size), dtype)
        values = calls.allocate(self.library, (*blocks, self.page_size, value_width), dtype)
        scaled = "kv" if cache_dtype in LARGEST_CACHE_CODE else ""
        return KVPages(
            keys, values, *(calls.allocate(self.library, (*blocks, self.page_size), np.float32) for _ in scaled)
        )

    def lookup(self, matrix: Matrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        rows = _plain(replace(matrix, shape=(len(ids), matrix.shape[-1])), self._layout(matrix).rows(matrix.codes, ids))
        return rows.dequantize(jnp.float32)

    def norm(
        self,
        x: Float[Array, "tokens *heads width"],
        scale: Float[Array, "*heads width"],
        bias: Float[Array, "*heads width"] | None,
        eps: float,
        centered: bool,
        batch: Batch,
    ) -> Float[Array, "tokens *heads width"]:
        return calls.norm(self.library, x, batch.live_rows, scale, bias, eps, centered)

    def add_norm(
        self,
        x: Float[Array, "tokens width"],
        update: Float[Array, "tokens width"],
        scale: Float[Array, "width"],
        bias: Float[Array, "width"] | None,
        eps: float,
        centered: bool,
        batch: Batch,
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "tokens width"]]:
        return calls.add_norm(self.library, x, update, batch.live_rows, scale, bias, eps, centered)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        y = calls.matmul(self.library, x, batch.live_rows, matrix.codes, bias, matrix.format, matrix.shape[-2])
        return self.activate(y, activation, batch) if activation else y

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Matrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        outputs = matrices.shape[-2]
        return calls.grouped_matmul(self.library, x, batch.group_sizes, matrices.codes, matrices.format, outputs)

    def activate(
        self, y: Float[Array, "tokens outputs"], activation: Activation, batch: Batch
    ) -> Float[Array, "tokens _outputs"]:
        return calls.activate(self.library, y, batch.live_rows, *activation)

    def attention(
        self,
        qkv: Float[Array, "tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        attended, *pool = calls.attention(
            self.library,
            qkv,
            rotation or (None, None),
            spec.own_slopes(),
            (batch.positions, batch.token_pages, batch.query_starts, batch.page_table),
            jax.tree.leaves(pages),
            heads=spec.heads,
            format=next(name for name, dtype in CACHE_TYPES.items() if dtype == pages.keys.dtype),
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
        )
        return attended, KVPages(*pool)

    def _layout(self, matrix: Matrix) -> panels.Layout:
        format, groups = matrix.format, -(-matrix.shape[-1] // calls.INPUT_GROUP)
        parts = {"scales": panels.Part(np.float32, 1, 4)} if format in ("int8", "fp8") else {}
        if format == "int4":
            parts = {"scales": panels.Part(np.float16, groups, 2), "zeros": panels.Part(np.uint8, groups, 1)}
        codes = groups * calls.INPUT_GROUP // (2 if format == "int4" else 1)
        parts["codes"] = panels.Part(CODE_TYPES[format], codes, CODE_WORDS[format])
        return panels.Layout(parts, self.library.panel_width)


def _plain(matrix: Matrix, arrays: dict[str, Any]) -> Matrix:
    """Of the formats, only int4 keeps its padding in the plain layout."""
    codes = arrays["codes"][..., : None if matrix.format == "int4" else matrix.shape[-1]]
    return replace(matrix, **arrays | {"codes": codes})
