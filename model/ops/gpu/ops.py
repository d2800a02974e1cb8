"""The ops on the Pallas kernels."""

from dataclasses import dataclass, replace
from typing import Self

import jax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.gpu import attention, latent_attention, mamba, products
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.ops.reference.latent_attention import AbsorbedQueries
from pallasite.model.ops.state_types import UNIT_LENGTH_EPS, DeltaRuleSpec, DeltaRuleWeights, StateSlots
from pallasite.pallas_kernels.tiles import GENERATIONS, Generation, Target
from pallasite.pallas_kernels.triton import delta_rule, recurrence
from pallasite.pallas_kernels.triton import norm as triton_norm

MOST_TOKENS_CONVOLVED_IN_TURN = 256  # the kernel walks through a sequence; XLA takes a long chunk's tokens all at once


@dataclass(frozen=True)
class GpuOps(Ops):
    """Each op takes the fastest of its allowed back ends that fits the call, and plain XLA if there is none."""

    generation: Generation = GENERATIONS["ampere"]
    matmul_backends: tuple[str, ...] = ("triton",)  # the norm kernel is checked, and dropped, with Triton's products
    attention_backends: tuple[str, ...] = ("triton",)  # Mosaic decodes only, so it needs Triton beside it
    interpret: bool = False

    @property
    def page_size(self) -> int:
        return attention.PAGE_SIZE

    def describe(self) -> str:
        def names(backends: tuple[str, ...]) -> str:
            return " and ".join(backend.capitalize() for backend in backends) or "plain XLA"

        mode = ", interpreted" if self.interpret else ""
        kernels = f"matmul: {names(self.matmul_backends)}; attention: {names(self.attention_backends)}"
        return f"Pallas for {self.generation.name.capitalize()}{mode} ({kernels})"

    def with_cores(self, cores: int) -> Self:
        return replace(self, generation=replace(self.generation, target=self.generation.target._replace(cores=cores)))

    @property
    def _target(self) -> Target:
        target = self.generation.target
        return target._replace(interpret=True, overlap=False) if self.interpret else target

    def _kernels(self, backends: tuple[str, ...]) -> KernelSet:
        return KernelSet(backends, self.generation, self._target, self.dtype)

    # Products

    def pack(self, matrix: Matrix) -> AnyMatrix:
        return products.pack(self._kernels(self.matmul_backends), matrix)

    def unpack(self, matrix: AnyMatrix) -> Matrix:
        return products.unpack(matrix)

    def packed_bytes(self, matrix: Matrix) -> int:
        return jax.eval_shape(self.pack, matrix).nbytes

    def lookup(self, matrix: AnyMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return products.lookup(matrix, ids)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        return products.linear(self._kernels(self.matmul_backends), x, matrix, batch, bias, activation)

    def linear_parts(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
    ) -> Float[Array, "*parts tokens outputs"]:
        parts = products.partial_sums(self._kernels(self.matmul_backends), x, matrix, batch, bias)
        return parts[0] if len(parts) == 1 else parts

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: AnyMatrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        if not self.matmul_backends:
            return super().grouped_linear(x, matrices, batch)
        return products.grouped_linear(self._kernels(self.matmul_backends), x, matrices, batch)

    # Row-wise ops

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
        _, normed = triton_norm.norm(
            x, None, scale, bias, eps=eps, centered=centered, dtype=self.dtype, target=self._target
        )
        return normed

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

    # Attention

    def attention(
        self,
        qkv: Float[Array, "*parts tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        if not self.attention_backends:
            return super().attention(qkv, rotation, pages, batch, spec, sinks)
        return attention.attention(self._kernels(self.attention_backends), qkv, rotation, pages, batch, spec, sinks)

    def _attend_to_latents(
        self, queries: AbsorbedQueries, pages: KVPages, batch: FlatBatch, scale: float
    ) -> Float[Array, "tokens heads rank"]:
        if not self.attention_backends:
            return super()._attend_to_latents(queries, pages, batch, scale)
        return latent_attention.attend(self._kernels(self.attention_backends), queries, pages, batch, scale)

    # Recurrent state: these kernels are checked, and dropped, with attention's

    def mamba(
        self,
        convolved: Float[Array, "tokens channels"],
        projected: Float[Array, "tokens inner+channels+heads"],
        weights: MambaWeights,
        states: StateSlots,
        batch: FlatBatch,
        spec: MambaSpec,
    ) -> tuple[Float[Array, "tokens inner"], StateSlots]:
        if not self.attention_backends:
            return super().mamba(convolved, projected, weights, states, batch, spec)
        return mamba.mamba(self._target, convolved, projected, weights, states, batch, spec)

    def convolve(
        self,
        x: Float[Array, "tokens columns"],
        weights: Float[Array, "channels*taps"],
        bias: Float[Array, "channels"] | None,
        silu: bool,
        states: StateSlots,
        batch: FlatBatch,
    ) -> tuple[Float[Array, "tokens channels"], StateSlots]:
        if not self.attention_backends or len(x) > MOST_TOKENS_CONVOLVED_IN_TURN:
            return super().convolve(x, weights, bias, silu, states, batch)
        y, slots = recurrence.convolve(
            x, weights, bias, states.convolution, _state_batch(batch), silu=silu, target=self._target
        )
        return y, states._replace(convolution=slots)

    def delta_rule(
        self,
        qkv: Float[Array, "tokens channels"],
        qkvz: Float[Array, "tokens columns"],
        gates: Float[Array, "tokens 2*heads"],
        weights: DeltaRuleWeights,
        states: StateSlots,
        batch: FlatBatch,
        spec: DeltaRuleSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], StateSlots]:
        if not self.attention_backends:
            return super().delta_rule(qkv, qkvz, gates, weights, states, batch, spec)
        y, slots = delta_rule.delta_rule(
            delta_rule.DeltaInputs(qkv, qkvz, gates, *weights),
            states.recurrence,
            _state_batch(batch),
            key_heads=spec.key_heads,
            unit_eps=UNIT_LENGTH_EPS,
            norm_eps=spec.eps,
            dtype=self.dtype,
            target=self._target,
        )
        return y, states._replace(recurrence=slots)


def _state_batch(batch: FlatBatch) -> recurrence.StateBatch:
    return recurrence.StateBatch(batch.query_starts, batch.start_slots, batch.token_slots)
