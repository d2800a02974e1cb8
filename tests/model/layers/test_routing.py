import jax
import numpy as np
import pytest

from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.routing import SigmoidRouting
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.choice import Types, choose_ops
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis

SILU = Activation("silu", gated=True)
GROUPED = SigmoidRouting(groups=8, active_groups=4, scale=2.5)


def test_bias_and_groups_sway_the_choice_but_not_the_shares():
    scores = np.float32([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2]])
    bias = np.float32([0, 0, 0, 0, 0, 0.35])
    routing = SigmoidRouting(groups=2, active_groups=1, scale=2.0)
    choices = routing.choose(Ops(), np.log(scores / (1 - scores)), RowBatch.of(1), bias, active=2, renormalized=True)
    assert choices.experts.tolist() == [[3, 5]]  # the best expert of all is in the worse group
    np.testing.assert_allclose(choices.shares, [[1.5, 0.5]], rtol=1e-5)


def test_extreme_logits_have_finite_gradients():
    def shares(logits):
        return SigmoidRouting().choose(Ops(), logits, RowBatch.of(1), None, active=2, renormalized=True).shares[0, 0]

    assert np.isfinite(jax.grad(shares)(np.float32([[-200, 0, 200]]))).all()


@pytest.mark.parametrize(
    "config",
    [
        ExpertsConfig(256, 8, 12, SILU, sigmoid=GROUPED, shared_width=20),
        ExpertsConfig(7, 3, 12, SILU, shared_width=20, shared_gate=True),
    ],
    ids=["deepseek", "qwen3_5"],
)
def test_token_has_the_same_bits_in_every_bucket(config):
    ops, _ = choose_ops(jax.devices("cpu")[0], "auto", Types("float32", "float32", "float32"), (), ())
    rng = np.random.default_rng(0)

    def supply(name, axes):
        values = rng.standard_normal(axes.shape(name.experts), np.float32) / 6
        return ops.pack(Matrix.of(values)) if axes.inputs else values

    block = config.build(Weights(supply), Axis("width", 40))
    run = jax.jit(lambda block, x: block(ops, x, RowBatch.of(len(x))))
    x = rng.standard_normal((256, 40), np.float32)
    together = np.asarray(run(block, x))
    for rows in (1, 4, 32):
        pieces = [run(block, x[at : at + rows]) for at in range(0, 96, rows)]
        np.testing.assert_array_equal(np.concatenate(pieces), together[:96])
