"""The interface that blocks call, and the base class whose methods kernels override."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, KVShape, Rotation
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch, SortedChoices
from pallasite.model.ops.draw_types import DrawSettings
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.low_rank_types import SlotTerms
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference import attention, delta_rule, latent_attention, mamba, products, recurrence, rowwise
from pallasite.model.ops.reference.draw import draw
from pallasite.model.ops.reference.latent_attention import AbsorbedQueries
from pallasite.model.ops.reference.logits import all_finite, argmax_by_blocks
from pallasite.model.ops.reference.low_rank import low_rank_product
from pallasite.model.ops.reference.pages import new_pages
from pallasite.model.ops.reference.products import total
from pallasite.model.ops.reference.routing import sort_choices
from pallasite.model.ops.reference.rowwise import Activation
from pallasite.model.ops.state_types import DeltaRuleSpec, DeltaRuleWeights, StateSlots
from pallasite.sharding.collectives import TensorAxis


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

    def hold_back(self, integers: Int[Array, "*shape"], until: Sequence[Array]) -> Int[Array, "*shape"]:
        """The same integers. Work on them waits for the other arrays, where the device gains from that."""
        return integers

    def describe(self) -> str:
        return "plain XLA"

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Shaped[Array, "*shape"]:
        """An array whose contents are written before they count. On a CPU it may take no memory until then."""
        return jnp.zeros(shape, dtype)

    # Products

    def pack(self, matrix: Matrix) -> AnyMatrix:
        """Put a matrix on the device, in the layout that `linear`, `grouped_linear` and `lookup` read."""
        return jax.device_put(matrix)

    def unpack(self, matrix: AnyMatrix) -> Matrix:
        """Undo `pack`, exactly."""
        return as_plain(matrix)

    def packed_bytes(self, matrix: Matrix) -> int:
        """The size of what `pack` would make. The matrix's arrays may be mere shapes."""
        return matrix.nbytes

    def share_read(self, matrix: Matrix) -> float:
        """How much of a packed matrix a product reads, if its weights are like a trained model's."""
        return 1.0

    def lookup(self, matrix: AnyMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        """Rows of a matrix, in float32."""
        return products.lookup(as_plain(matrix), ids)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: AnyMatrix,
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
        matrix: AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
    ) -> Float[Array, "*parts tokens outputs"]:
        """`linear`, for `add_norm` or `attention` to read: a kernel may leave them its partial sums to add up."""
        return self.linear(x, matrix, batch, bias)

    def all_reduce(self, parts: Float[Array, "*parts tokens width"]) -> Float[Array, "*_parts tokens width"]:
        """Add up what the tensor-parallel devices made of their shares of a matrix's inputs."""
        return self.axis.sum(total(parts)) if self.axis.size > 1 else parts

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: AnyMatrix, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        """Multiply each run of rows by its own expert's matrix, in float32. Experts with no rows are not read."""
        return products.grouped_product(x, matrices, batch.group_sizes, self._product)

    def _product(self, x: Float[Array, "tokens inputs"], matrix: AnyMatrix) -> Float[Array, "tokens outputs"]:
        """What `linear` and `grouped_linear` are made of. Ops that stay in XLA need override only this."""
        return products.product(x, as_plain(matrix), self.dtype)

    # Routing

    def top_k(
        self, scores: Float[Array, "tokens *groups width"], k: int, batch: Batch
    ) -> tuple[Float[Array, "tokens *groups k"], Int[Array, "tokens *groups k"]]:
        """The largest scores and their places, the largest first. Of equal ones, the earlier comes first."""
        largest, places = jax.lax.top_k(scores, k)
        return largest, places

    def sort_choices(self, chosen: Int[Array, "tokens active"], num_experts: int, batch: Batch) -> SortedChoices:
        return sort_choices(chosen, num_experts, batch)

    # Adapters

    def factor_dtype(self, weight_dtype: str) -> str:
        """Of the factors that `add_low_rank` reads, in a model whose float weights have that dtype."""
        return self.dtype

    def add_low_rank(
        self, y: Float[Array, "rows outputs"], x: Float[Array, "rows inputs"], terms: SlotTerms, batch: Batch
    ) -> Float[Array, "rows outputs"]:
        """The product `y` of `x`, plus the term of the adapter in each row's slot."""
        return y + low_rank_product(x, terms, batch)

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
        """RMS norm, or layer norm if `centered`."""
        return rowwise.norm(x, scale, bias, eps, centered).astype(self.dtype)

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

    def activate(
        self, y: Float[Array, "tokens outputs"], activation: Activation, batch: Batch
    ) -> Float[Array, "tokens _outputs"]:
        return rowwise.activate(y, activation).astype(self.dtype)

    # Logits

    def argmax(self, scores: Float[Array, "rows vocab"]) -> Int[Array, "rows"]:
        """The first of each row's largest."""
        return argmax_by_blocks(scores)

    def draw(self, scores: Float[Array, "rows vocab"], settings: DrawSettings) -> Int[Array, "rows"]:
        return draw(scores, settings)

    def all_finite(self, logits: Float[Array, "rows vocab"]) -> Bool[Array, "rows"]:
        return all_finite(logits)

    # Attention

    def new_pages(self, count: int, shape: KVShape, cache_dtype: str) -> KVPages:
        """One layer's pages, in the layout that `attention` reads."""
        return new_pages(count, self.page_size, shape, cache_dtype)

    def attention(
        self,
        qkv: Float[Array, "*parts tokens fused"],
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
        spec: AttentionSpec,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
        """Rotate, write keys and values to their pages in place, then attend. `qkv` is all q, all k, all v."""
        return attention.attention(total(qkv), rotation, pages, batch, spec, self.dtype, sinks)

    def latent_attention(
        self,
        inputs: LatentInputs,
        up: AnyMatrix,
        rotation: Rotation,
        pages: KVPages,
        batch: FlatBatch,
        spec: LatentSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
        """Rotate, cache the latents in place, then attend. `up` has each head's rows for keys, then for values."""
        weights = as_plain(up).dequantize(self.dtype)
        return latent_attention.latent_attention(inputs, weights, rotation, pages, batch, spec, self._attend_to_latents)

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
        """For adapters: `shifts` join the queries in the latents' space, and what they attend to is returned too."""
        attended = []

        def attend(queries: AbsorbedQueries, pages: KVPages, batch: FlatBatch, scale: float) -> Array:
            shifted = (queries.latent + shifts.swapaxes(0, 1)).astype(queries.latent.dtype)
            attended.append(self._attend_to_latents(queries._replace(latent=shifted), pages, batch, scale))
            return attended[0]

        weights = as_plain(up).dequantize(self.dtype)
        values, pages = latent_attention.latent_attention(inputs, weights, rotation, pages, batch, spec, attend)
        return values, attended[0].swapaxes(0, 1), pages

    def _attend_to_latents(
        self, queries: AbsorbedQueries, pages: KVPages, batch: FlatBatch, scale: float
    ) -> Float[Array, "tokens heads rank"]:
        return latent_attention.attend(queries, pages, batch, scale)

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
        """The causal convolution of each of the first columns of `x`, in float32."""
        y, slots = recurrence.convolve(x[:, : states.convolution.shape[2]], weights, states.convolution, batch)
        y = y if bias is None else y + bias
        return jax.nn.silu(y) if silu else y, states._replace(convolution=slots)

    def mamba(
        self,
        convolved: Float[Array, "tokens channels"],
        projected: Float[Array, "tokens inner+channels+heads"],
        weights: MambaWeights,
        states: StateSlots,
        batch: FlatBatch,
        spec: MambaSpec,
    ) -> tuple[Float[Array, "tokens inner"], StateSlots]:
        """Mamba-2's recurrence, gated. The gates are the first columns of `projected`, and the steps its last."""
        return self._recur(partial(mamba.step, weights, spec), mamba.MambaRow(convolved, projected), states, batch)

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
        """The gated delta rule on `qkv`, and the norm of each head's answer, times the silu of the z in `qkvz`.

        `gates` is each head's strength, then each head's step, before their functions.
        """
        answers, states = self._recur(delta_rule.step, delta_rule.rows_of(qkv, gates, weights, spec), states, batch)
        return delta_rule.gated_norm(answers, qkvz, weights, spec).astype(self.dtype), states

    def _recur(
        self, step: recurrence.Recurrence, rows: Any, states: StateSlots, batch: FlatBatch
    ) -> tuple[Float[Array, "tokens *outputs"], StateSlots]:
        """What every recurrence is made of. Ops that stay in XLA need override only this."""
        assert states.recurrence is not None
        outputs, slots = recurrence.recur(step, rows, states.recurrence, batch)
        return outputs, states._replace(recurrence=slots)
