import jax
import numpy as np
import pytest
from fixtures import cases

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.layers.experts import ExpertsConfig, route
from pallasite.model.layers.routing import choose_by_softmax
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.sharding.mesh import DeviceGroup

run_block = jax.jit(lambda block, ops, x, batch: block(ops, x, batch), static_argnums=1)


def padded(x, rows):
    return np.concatenate([x, np.full((rows - len(x), x.shape[1]), np.nan, np.float32)]), RowBatch.of(len(x))


def test_padding_goes_to_no_expert():
    logits, batch = padded(np.float32([[0, 3, 1, 2], [5, 4, 0, 0]]), rows=5)
    config = ExpertsConfig(count=4, active=2, expert_width=8, activation=Activation("silu", gated=True))
    routes = jax.jit(route, static_argnums=(0, 3))(
        Ops(), choose_by_softmax(Ops(), logits, batch, 2, True), batch, config
    )
    assert routes.batch.group_sizes.tolist() == [1, 2, 0, 1]
    assert routes.tokens[:4].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("renormalized", [False, True])
def test_token_has_the_same_bits_in_every_bucket_at_qwens_128_experts(renormalized, tmp_path):
    config = cases.CASES["qwen3_moe"] | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": renormalized}
    model = Blueprint.find(cases.write(tmp_path, "qwen3_moe", config=config), dummy=True).load([DeviceGroup.first()])
    block, x = model.decoder.layers[1].mlp, np.random.RandomState(0).randn(250, 72).astype(np.float32)
    together = np.asarray(run_block(block, model.ops, *padded(x, 512)))[: len(x)]
    assert np.isfinite(together).all()
    for count, rows in ((1, 1), (3, 4), (50, 64)):
        pieces = [run_block(block, model.ops, *padded(x[at : at + count], rows)) for at in range(0, 150, count)]
        np.testing.assert_array_equal(np.concatenate([np.asarray(y)[:count] for y in pieces]), together[:150])


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantized_experts_match_a_plain_loop_over_their_rounded_weights(quantization, tmp_path):
    model = Blueprint.find(cases.write(tmp_path, "mixtral")).load([DeviceGroup.first()], quantization=quantization)
    block, x = model.decoder.layers[0].mlp, np.random.RandomState(0).randn(9, 72).astype(np.float32)
    matrices = block.router.matrix, block.up, block.down
    assert [matrix.format.name for matrix in matrices] == ["bfloat16", quantization, quantization]
    router, up, down = (np.asarray(model.ops.unpack(matrix).dequantize("float32")) for matrix in matrices)
    expected = np.zeros_like(x)
    for token, row in zip(x, expected, strict=True):
        odds = np.exp(router @ token)
        chosen = np.argsort(odds)[-2:]
        for expert in chosen:
            gate, value = np.split(up[expert] @ token, 2)
            row += down[expert] @ (gate / (1 + np.exp(-gate)) * value) * odds[expert] / odds[chosen].sum()
    got = np.asarray(run_block(block, model.ops, *padded(x, 16)))[:9]
    # The kernels for integer weights round their inputs to 8 bits.
    assert np.linalg.norm(got - expected) < (1e-5 if quantization == "fp8" else 0.02) * np.linalg.norm(expected)
