"""Matrices of bfloat16 are held in twelve bits a weight where that loses nothing, and in sixteen otherwise."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import EVERY_BUILD, ONE_OF_EACH_WIDTH

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import BFLOAT16
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.cpu import CpuOps

COMPACTING_BUILDS = {name: ops for name, ops in EVERY_BUILD.items() if ops.share_read(BFLOAT16) < 1}


def trained_like(outputs, inputs, size=0.02):
    """With heavy tails, rows of different sizes, and a few zeros."""
    rng = np.random.default_rng([outputs, inputs])
    weights = rng.standard_t(5, (outputs, inputs)) * rng.uniform(0.5, 2, (outputs, 1)) * size
    return np.where(rng.random(weights.shape) < 1e-3, 0, weights).astype(jnp.bfloat16)


def share_written(packed):
    """Memory that packing leaves alone is zero."""
    held = np.asarray(packed.packed).ravel()
    return (np.flatnonzero(held)[-1] + 1) / len(held)


@pytest.mark.parametrize("size", [1e-37, 0.02, 1e35])
@pytest.mark.parametrize("name", COMPACTING_BUILDS)
def test_weights_of_any_size_take_the_share_that_plans_count(name, size):
    ops, weights = COMPACTING_BUILDS[name], trained_like(64, 2048, size)
    packed = ops.pack(Matrix.of(weights))
    assert share_written(packed) == pytest.approx(ops.share_read(BFLOAT16), abs=0.01)
    assert ops.unpack(packed).values.tobytes() == weights.tobytes()


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_every_bit_pattern_comes_back(name, crowded):
    """Spread among many ordinary weights the patterns are exceptions. Crowded, they leave the matrix in 16 bits."""
    ops, weights = ONE_OF_EACH_WIDTH[name], trained_like(101 if crowded else 12_001, 1003)
    places = np.random.default_rng(0).choice(weights.size, 2**16, replace=False)
    weights.view(np.uint16).ravel()[places] = np.arange(2**16)

    packed = ops.pack(Matrix.of(weights))

    assert (share_written(packed) < 0.9) == (name in COMPACTING_BUILDS and not crowded)
    assert ops.unpack(packed).values.tobytes() == weights.tobytes()
    ids = np.int32([100, 0, 1, 100, 33])
    rows = np.asarray(jax.jit(ops.lookup)(packed, ids))
    np.testing.assert_array_equal(rows.view(np.uint32), weights[ids].view(np.uint16).astype(np.uint32) << 16)


@pytest.mark.parametrize("may_round_inputs", [False, True])
@pytest.mark.parametrize("name", COMPACTING_BUILDS)
def test_products_have_the_same_bits_in_either_layout(name, may_round_inputs):
    ops = CpuOps(library=replace(COMPACTING_BUILDS[name].library, may_round_inputs=may_round_inputs))
    weights = trained_like(600, 333)
    weights[0, 0], weights[7, 32], weights[7, 33], weights[529, 332] = 3e4, -1e-20, 900, -5e3
    pruned = weights.copy()
    pruned[530:, ::2] = 0
    compact, plain = ops.pack(Matrix.of(weights)), ops.pack(Matrix.of(pruned))
    assert share_written(compact) < 0.8 < share_written(plain)

    linear, x = jax.jit(ops.linear), np.random.default_rng(0).standard_normal((50, 333), np.float32)
    for count in (1, 5, 12, 13, 16, 17, 50):
        ours, expected = (np.asarray(linear(x, each, RowBatch.of(count)))[:count, :530] for each in (compact, plain))
        np.testing.assert_array_equal(ours, expected)
