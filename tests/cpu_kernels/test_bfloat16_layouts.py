"""Matrices of bfloat16 are held in twelve bits a weight where that loses nothing, and in sixteen otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import EVERY_BUILD, FIXED_POINT_BUILDS, ONE_OF_EACH_WIDTH, allowed_to_round

from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.batch import RowBatch

COMPACTING_BUILDS = [name for name in EVERY_BUILD if name.startswith(("avx512", "amx"))]


def trained_like(outputs, inputs, size=0.02):
    """With heavy tails, rows of different sizes, and a few zeros."""
    rng = np.random.default_rng([outputs, inputs])
    weights = rng.standard_t(5, (outputs, inputs)) * rng.uniform(0.5, 2, (outputs, 1)) * size
    return np.where(rng.random(weights.shape) < 1e-3, 0, weights).astype(jnp.bfloat16)


def share_written(packed):
    """Memory that packing leaves alone is zero."""
    held = np.asarray(packed.packed).ravel()
    return (np.flatnonzero(held)[-1] + 1) / len(held)


def assert_comes_back(ops, packed, weights):
    assert ops.unpack(packed).values.tobytes() == weights.tobytes()
    ids = np.int32([100, 0, 1, 100, 33, len(weights) - 1])
    rows = np.asarray(jax.jit(ops.lookup)(packed, ids))
    np.testing.assert_array_equal(rows.view(np.uint32), weights[ids].view(np.uint16).astype(np.uint32) << 16)


@pytest.mark.parametrize("size", [1e-37, 0.02, 1e35])
@pytest.mark.parametrize("name", COMPACTING_BUILDS)
def test_compact_weights_of_any_size_take_the_share_that_plans_count(name, size):
    ops, matrix = EVERY_BUILD[name], Matrix.of(trained_like(64, 2048, size))
    packed = ops.pack(matrix)
    assert share_written(packed) == pytest.approx(ops.share_read(matrix), abs=0.01)
    assert ops.unpack(packed).values.tobytes() == matrix.values.tobytes()


@pytest.mark.parametrize("size", [1e-30, 0.02, 1e35])
@pytest.mark.parametrize("name", FIXED_POINT_BUILDS)
def test_fixed_point_weights_of_any_size_take_the_share_that_plans_count(name, size):
    ops, matrix = allowed_to_round(name), Matrix.of(trained_like(528, 2048, size))
    packed = ops.pack(matrix)
    panels = np.asarray(packed.packed)
    end_of_panels = panels.ravel().view(np.int64)[1 + len(panels)]  # from the directory
    assert end_of_panels / panels.size == pytest.approx(ops.share_read(matrix), abs=0.01)
    assert_comes_back(ops, packed, matrix.values)


@pytest.mark.parametrize("name", [name for name in FIXED_POINT_BUILDS if name not in COMPACTING_BUILDS])
def test_weights_whose_products_may_not_round_are_counted_and_held_in_sixteen_bits(name):
    for ops, outputs in [(EVERY_BUILD[name], 528), (allowed_to_round(name), 512)]:
        matrix = Matrix.of(trained_like(outputs, 256))
        assert ops.share_read(matrix) == 1
        assert share_written(ops.pack(matrix)) > 0.99


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_every_bit_pattern_comes_back(name, crowded):
    """Spread among many ordinary weights the patterns are exceptions. Crowded, they leave the matrix in 16 bits."""
    ops, weights = allowed_to_round(name), trained_like(101 if crowded else 12_001, 1003)
    places = np.random.default_rng(0).choice(weights.size, 2**16, replace=False)
    weights.view(np.uint16).ravel()[places] = np.arange(2**16)

    packed = ops.pack(Matrix.of(weights))

    assert (share_written(packed) < 0.9) == (name in COMPACTING_BUILDS and not crowded)
    assert_comes_back(ops, packed, weights)


@pytest.mark.parametrize("name", FIXED_POINT_BUILDS)
def test_every_finite_bit_pattern_comes_back_from_fixed_point(name):
    """A pattern lies once among its like, where it is exact, and once among the largest, where it is listed."""
    patterns = np.arange(2**16, dtype=np.uint16)
    patterns = patterns[patterns & 0x7FFF < 0x7F80].view(jnp.bfloat16).reshape(-1, 256)
    among_the_largest = np.full((16 * len(patterns), 256), 3e38, jnp.bfloat16)
    among_the_largest[:, ::16] = patterns.reshape(-1, 16)
    ops, weights = allowed_to_round(name), np.concatenate([patterns, among_the_largest])

    packed = ops.pack(Matrix.of(weights))

    assert share_written(packed) < 0.9
    assert_comes_back(ops, packed, weights)


@pytest.mark.parametrize("name", FIXED_POINT_BUILDS)
def test_a_pruned_matrix_has_no_room_for_its_list_and_stays_exact(name):
    ops, weights = allowed_to_round(name), trained_like(528, 256)
    weights[:, 1::4] = weights[:, 2::4] = 0
    packed = ops.pack(Matrix.of(weights))
    assert_comes_back(ops, packed, weights)
    np.testing.assert_array_equal(ops.linear(np.eye(256, dtype="f"), packed, RowBatch.of(256)), weights.T.astype("f"))


@pytest.mark.parametrize("may_round_inputs", [False, True])
@pytest.mark.parametrize("name", COMPACTING_BUILDS)
def test_products_have_the_same_bits_in_the_compact_layout(name, may_round_inputs):
    ops = allowed_to_round(name) if may_round_inputs else EVERY_BUILD[name]
    weights = trained_like(600, 333)
    weights[0, 0], weights[7, 32], weights[7, 33], weights[529, 332] = 3e4, -1e-20, 900, -5e3
    weights[1:, 1] = 100  # the rest of its block is then too small for fixed point
    pruned = weights.copy()
    pruned[530:, ::2] = 0
    compact, plain = ops.pack(Matrix.of(weights)), ops.pack(Matrix.of(pruned))
    assert share_written(compact) < 0.8 < share_written(plain)

    linear, x = jax.jit(ops.linear), np.random.default_rng(0).standard_normal((50, 333), np.float32)
    for count in (1, 5, 12, 13, 16, 17, 50):
        ours, expected = (np.asarray(linear(x, each, RowBatch.of(count)))[:count, :530] for each in (compact, plain))
        np.testing.assert_array_equal(ours, expected)
