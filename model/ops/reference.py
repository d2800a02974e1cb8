"""The ops that blocks call, in plain XLA: right on every device, and the base that kernels override."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.attention import CACHE_DTYPES, LARGEST_CACHE_CODE, AttentionSpec, KVPages, Rotation
from pallasite.model.matrix import Matrix
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.reference_attention import attend, rotate, split_heads, write_pages
from pallasite.sharding.collectives import TensorAxis

NONLINEARITIES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class Activation(NamedTuple):
    function: str  # a key of NONLINEARITIES
    gated: bool  # the first half of the outputs goes through the function and multiplies the second


def total(parts: Float[Array, "*parts tokens outputs"]) -> Float[Array, "tokens outputs"]:
    """The product that `linear_parts` left in parts."""
    return parts.sum(0) if parts.ndim == 3 else parts


@dataclass(frozen=True)
class Ops:
    """The one door to the kernels. Each op is handed the `Batch` that its rows belong to."""

    dtype: str = "float32"  # of activations; the residual stream and all sums are float32
    axis: TensorAxis = field(default=TensorAxis(), kw_only=True)

    @property
    def page_size(self) -> int:
        return 32

    @property
    def skips_padding(self) -> bool:
        """Whether padding rows cost next to nothing, so that a few buckets are enough."""
        return False

    @property
    def compiler_options(self) -> dict[str, str | int | bool]:
        """For XLA, when it compiles a step made of these ops."""
        return {}

    def describe(self) -> str:
        return "plain XLA"

    def pack(self, matrix: Matrix) -> Matrix:
        """Put a matrix on the device, in the layout that `linear`, `grouped_linear` and `lookup` read."""
        return jax.device_put(matrix)

    def unpack(self, matrix: Matrix) -> Matrix:
        """Undo `pack`, exactly."""
        return matrix

    def new_pages(self, count: int, spec: AttentionSpec, cache_dtype: str) -> KVPages:
        shape = (count, spec.kv_heads, self.page_size, spec.head_size)
        codes = [jnp.zeros(shape, CACHE_DTYPES[cache_dtype]) for _ in "kv"]
        scales = [jnp.zeros(shape[:3], jnp.float32) for _ in "kv" if cache_dtype in LARGEST_CACHE_CODE]
        return KVPages(*codes, *scales)

    def lookup(self, matrix: Matrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        """Rows of a matrix, in float32."""
        rows = jax.tree.map(lambda part: part[ids], matrix)
        return replace(rows, shape=(len(ids), matrix.shape[-1])).dequantize(jnp.float32)

    def norm(
        self,
        x: Float[Array, "tokens *heads width"],
        scale: Float[Array, "*heads width"],
        bias: Float[Array, "*heads width"] | None,
        eps: float,
        centered: bool,
        batch: Batch,
    ) -> Float[Array, "tokens *heads width"]:
        """RMS norm, or layer norm if `centered`."""
        wide = x.astype(jnp.float32)  # squares overflow float16
        if centered:
            wide -= wide.mean(-1, keepdims=True)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * scale
        return (normed if bias is None else normed + bias).astype(self.dtype)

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
        """The residual stream with `update` added, and its norm."""
        x += total(update)
        return x, self.norm(x, scale, bias, eps, centered, batch)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        """`activation(x @ matrix.T + bias)`: in the activations' dtype if activated, else in float32."""
        y = self._product(x, matrix)
        y = y if bias is None else y + bias
        return self.activate(y, activation, batch) if activation else y

    def linear_parts(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Matrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
    ) -> Float[Array, "*parts tokens outputs"]:
        """`linear`, for `add_norm` or `attention` to read: a kernel may leave them its partial sums to add up."""
        return self.linear(x, matrix, batch, bias)

    def all_reduce(self, parts: Float[Array, "*parts tokens width"]) -> Float[Array, "*_parts tokens width"]:
        """Add up what the tensor-parallel devices made of their shares of a matrix's inputs."""
        return self.axis.sum(total(parts)) if self.axis.size > 1 else parts

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Matrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        """Multiply each run of rows by its own expert's matrix, in float32. Experts with no rows are not read."""
        ends, rows = jnp.cumsum(batch.group_sizes), len(x)
        tile = min(rows, 128)
        padded = jnp.pad(x, ((0, tile), (0, 0)))

        def add_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, out = state
            expert = (ends <= start).sum()
            matrix = replace(jax.tree.map(lambda part: part[expert], matrices), shape=matrices.shape[1:])
            y = self._product(lax.dynamic_slice_in_dim(padded, start, tile), matrix)
            # Rows past this expert's end are written again by the next one.
            return jnp.minimum(start + tile, ends[expert]), lax.dynamic_update_slice_in_dim(out, y, start, 0)

        out = jnp.zeros((rows + tile, matrices.shape[1]), jnp.float32)
        return lax.while_loop(lambda state: state[0] < ends[-1], add_tile, (jnp.int32(0), out))[1][:rows]

    def activate(
        self, y: Float[Array, "tokens outputs"], activation: Activation, batch: Batch
    ) -> Float[Array, "tokens _outputs"]:
        function = NONLINEARITIES[activation.function]
        if not activation.gated:
            return function(y).astype(self.dtype)
        gate, up = jnp.split(y, 2, axis=-1)
        return (function(gate) * up).astype(self.dtype)

    def attention(
        self,
        qkv: Float[Array, "*parts tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        """Rotate, write keys and values to their pages in place, then attend. `qkv` is all q, all k, all v."""
        queries, keys, values = split_heads(total(qkv), spec)
        pages = write_pages(pages, rotate(keys, rotation), values, batch)
        attended = attend(rotate(queries, rotation).astype(self.dtype), pages, batch, spec)
        return attended.reshape(len(attended), -1), pages

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
        if matrix.codes.dtype != self.dtype:
            # Tied to its input, a matrix is expanded only when its turn comes, and never all of them at once.
            x, matrix = lax.optimization_barrier((x, matrix))
        return jnp.einsum(
            "ti,oi->to",
            x.astype(self.dtype),
            matrix.dequantize(self.dtype),
            precision=lax.Precision.HIGHEST if self.dtype == "float32" else None,
            preferred_element_type=jnp.float32,
        )
