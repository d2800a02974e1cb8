"""A dense feed-forward with experts beside it. Each has norms of its own, so it takes the stream as it is."""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx

from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Update
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import Norm, NormConfig
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Ops, total
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class DenseAndExpertsConfig:
    dense: MlpConfig
    experts: ExpertsConfig
    norm: NormConfig

    @property
    def hidden_width(self) -> int:
        return self.dense.hidden_width + self.experts.hidden_width

    @property
    def expert_share(self) -> float:
        return self.experts.expert_share

    def sharded(self, shards: int) -> Self:
        return replace(self, dense=self.dense.sharded(shards), experts=self.experts.sharded(shards))

    def build(self, weights: Weights, width: Axis) -> "DenseAndExperts":
        return DenseAndExperts(weights, self, width)


class DenseAndExperts(nnx.Module):
    def __init__(self, weights: Weights, config: DenseAndExpertsConfig, width: Axis) -> None:
        self.dense_norm = Norm(weights, "mlp_norm", config.norm, width)
        self.dense = config.dense.build(weights, width)
        self.dense_out_norm = Norm(weights, "dense_out_norm", config.norm, width)
        self.router_norm = Norm(weights, "router_norm", config.norm, width)
        self.experts_norm = Norm(weights, "experts_norm", config.norm, width)
        self.experts = config.experts.build(weights, width)
        self.experts_out_norm = Norm(weights, "experts_out_norm", config.norm, width)

    def __call__(self, ops: Ops, x: Stream, batch: Batch) -> Update:
        def finished(share: Update, norm: Norm) -> Stream:
            return norm(ops, total(ops.all_reduce(share)), batch).astype("float32")

        dense = self.dense(ops, self.dense_norm(ops, x, batch), batch)
        routed_by = self.router_norm(ops, x, batch) * x.shape[1] ** -0.5
        routed = self.experts(ops, self.experts_norm(ops, x, batch), batch, routed_by)
        whole = finished(dense, self.dense_out_norm) + finished(routed, self.experts_out_norm)
        return whole * (ops.axis.index() == 0)  # the layer adds up the devices' shares
