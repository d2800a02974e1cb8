"""A matrix and its bias."""

from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis

# What a block adds to the residual stream. A kernel may leave it as partial sums, which the next norm adds up.
Update = Float[Array, "*parts tokens width"]


class Linear(nnx.Module):
    """Projections of the same input are fused into one matrix, so `outputs` has an axis for each."""

    def __init__(
        self, weights: Weights, name: str, outputs: tuple[Axis, ...], inputs: Axis, bias: bool = False
    ) -> None:
        self.matrix = nnx.data(weights.matrix(name, outputs, inputs))
        self.bias = nnx.data(weights.bias(name, outputs, inputs) if bias else None)

    def __call__(
        self, ops: Ops, x: Float[Array, "tokens inputs"], batch: Batch, activation: Activation | None = None
    ) -> Float[Array, "tokens outputs"]:
        return ops.linear(x, self.matrix, batch, self.bias, activation)

    def parts(self, ops: Ops, x: Float[Array, "tokens inputs"], batch: Batch) -> Float[Array, "*parts tokens outputs"]:
        """The product, perhaps as partial sums, for an op that can add them up as it reads them."""
        return ops.linear_parts(x, self.matrix, batch, self.bias)
