"""The ops on the native CPU kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallasite.cpu_kernels.calls import low_rank, recurrence, routing, rowwise
from pallasite.cpu_kernels.calls.buffers import allocate
from pallasite.cpu_kernels.calls.logits import all_finite, argmax, draw
from pallasite.cpu_kernels.library import Library
from pallasite.cpu_kernels.panels import Arena
from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix, as_packed, as_plain
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, KVShape, Rotation
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch, SortedChoices
from pallasite.model.ops.cpu import attention, latent_attention, mamba, products
from pallasite.model.ops.draw_types import DrawSettings
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.low_rank_types import SlotTerms
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.ops.state_types import DeltaRuleSpec, DeltaRuleWeights, StateSlots


@dataclass(frozen=True, kw_only=True)
class CpuOps(Ops):
    library: Library
    arena: Arena = field(default_factory=Arena, compare=False)

    @property
    def page_size(self) -> int:
        return attention.PAGE_SIZE

    @property
    def skips_padding(self) -> bool:
        return True

    def hold_back(self, integers: Int[Array, "*shape"], until: Sequence[Array]) -> Int[Array, "*shape"]:
        """Adds a zero made of those arrays, so that fewer of XLA's kernels are ready at once.

        With over nine ready, XLA wakes a thread for some of them, which then spins on a core that the products need.
        """
        hidden_zero = lax.optimization_barrier(jnp.int32(0))  # XLA orders kernels only by the data that they read
        for array in until:
            integers += hidden_zero * array.ravel()[0].astype(jnp.int32)
        return integers

    def describe(self) -> str:
        return f"native CPU kernels ({self.library.instruction_set}, {self.library.threads} threads)"

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Shaped[Array, "*shape"]:
        return allocate(self.library, shape, np.dtype(dtype).type, fills_in_order=False)

    # Products

    def pack(self, matrix: Matrix) -> PackedMatrix:
        return products.pack(self.library, matrix, self.arena)

    def unpack(self, matrix: AnyMatrix) -> Matrix:
        return products.unpack(self.library, as_packed(matrix))

    def packed_bytes(self, matrix: Matrix) -> int:
        return products.packed_bytes(self.library, matrix)

    def share_read(self, matrix: Matrix) -> float:
        return products.share_read(self.library, matrix)

    def lookup(self, matrix: AnyMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return products.lookup(self.library, as_packed(matrix), ids)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        return products.linear(self.library, x, as_packed(matrix), batch, bias, activation)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: AnyMatrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        return products.grouped_linear(self.library, x, as_packed(matrices), batch)

    # Routing

    def top_k(
        self, scores: Float[Array, "tokens *groups width"], k: int, batch: Batch
    ) -> tuple[Float[Array, "tokens *groups k"], Int[Array, "tokens *groups k"]]:
        return routing.top_k(self.library, scores, batch.live_rows, k)

    def sort_choices(self, chosen: Int[Array, "tokens active"], num_experts: int, batch: Batch) -> SortedChoices:
        return SortedChoices(*routing.sort_choices(self.library, chosen, batch.live_rows, num_experts))

    # Adapters

    def factor_dtype(self, weight_dtype: str) -> str:
        """A decoding step's terms take as long as reading their factors, and float16 is finer than bfloat16."""
        return "float32" if weight_dtype == "float32" else "float16"

    def add_low_rank(
        self, y: Float[Array, "rows outputs"], x: Float[Array, "rows inputs"], terms: SlotTerms, batch: Batch
    ) -> Float[Array, "rows outputs"]:
        assert batch.adapter_slots is not None
        rows = batch.live_rows, batch.adapter_slots, batch.group_sizes if isinstance(batch, ExpertBatch) else None
        return low_rank.add_low_rank(self.library, y, x, *rows, *terms.stack, terms.index, terms.part_sizes)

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
        return rowwise.norm(self.library, x, batch.live_rows, scale, bias, eps, centered)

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
        return rowwise.add_norm(self.library, x, update, batch.live_rows, scale, bias, eps, centered)

    def activate(
        self, y: Float[Array, "tokens outputs"], activation: Activation, batch: Batch
    ) -> Float[Array, "tokens _outputs"]:
        return rowwise.activate(self.library, y, batch.live_rows, activation.function, activation.gated)

    # Logits

    def argmax(self, scores: Float[Array, "rows vocab"]) -> Int[Array, "rows"]:
        return argmax(self.library, scores.astype(np.float32))

    def draw(self, scores: Float[Array, "rows vocab"], settings: DrawSettings) -> Int[Array, "rows"]:
        return draw(self.library, scores.astype(np.float32), *settings)

    def all_finite(self, logits: Float[Array, "rows vocab"]) -> Bool[Array, "rows"]:
        return all_finite(self.library, logits.astype(np.float32))

    # Attention

    def new_pages(self, count: int, shape: KVShape, cache_dtype: str) -> KVPages:
        return attention.new_pages(self.library, count, shape, cache_dtype)

    def attention(
        self,
        qkv: Float[Array, "tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        return attention.attention(self.library, qkv, rotation, pages, batch, spec, sinks)

    def latent_attention(
        self,
        inputs: LatentInputs,
        up: AnyMatrix,
        rotation: Rotation,
        pages: KVPages,
        batch: FlatBatch,
        spec: LatentSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
        return latent_attention.latent_attention(self.library, inputs, as_plain(up), rotation, pages, batch, spec)

    def shifted_latent_attention(
        self,
        inputs: LatentInputs,
        shifts: Float[Array, "heads tokens rank"],
        up: AnyMatrix,
        rotation: Rotation,
        pages: KVPages,
        batch: FlatBatch,
        spec: LatentSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], Float[Array, "heads tokens rank"], KVPages]:
        plain = as_plain(up)
        return latent_attention.shifted_latent_attention(
            self.library, inputs, shifts, plain, rotation, pages, batch, spec
        )

    # Recurrent state

    def convolve(
        self,
        x: Float[Array, "tokens columns"],
        weights: Float[Array, "channels*taps"],
        bias: Float[Array, "channels"] | None,
        silu: bool,
        states: StateSlots,
        batch: FlatBatch,
    ) -> tuple[Float[Array, "tokens channels"], StateSlots]:
        y, slots = recurrence.convolve(self.library, x, weights, bias, silu, states.convolution, _state_batch(batch))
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
        assert states.recurrence is not None
        y, slots = recurrence.call_with_slots(
            self.library,
            "delta_rule",
            [qkv, qkvz, gates, *weights],
            _state_batch(batch),
            states.recurrence,
            spec.value_width,
            key_heads=np.int32(spec.key_heads),
            eps=np.float32(spec.eps),
        )
        return y, states._replace(recurrence=slots)

    def mamba(
        self,
        convolved: Float[Array, "tokens channels"],
        projected: Float[Array, "tokens inner+channels+heads"],
        weights: MambaWeights,
        states: StateSlots,
        batch: FlatBatch,
        spec: MambaSpec,
    ) -> tuple[Float[Array, "tokens inner"], StateSlots]:
        return mamba.mamba(self.library, convolved, projected, weights, states, _state_batch(batch), spec)


def _state_batch(batch: FlatBatch) -> recurrence.StateBatch:
    return recurrence.StateBatch(batch.query_starts, batch.start_slots, batch.token_slots)
