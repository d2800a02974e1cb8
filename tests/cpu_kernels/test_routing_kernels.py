"""The native choosing and sorting of experts, against XLA's sorts."""

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.reference import Ops


@pytest.mark.parametrize(
    ("shape", "k", "live"), [((1, 8), 2, 1), ((300, 128), 8, 290), ((9, 4, 6), 2, 5), ((4, 3), 3, 4), ((4, 5), 1, 0)]
)
def test_top_k_breaks_ties_and_orders_odd_floats_as_xla_does(shape, k, live):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=shape).round(1).astype(np.float32)
    is_odd = rng.random(shape) < 2 / shape[-1]
    scores[is_odd] = rng.choice([np.inf, -np.inf, np.nan, -np.nan, 0.0, -0.0], is_odd.sum())
    scores[0] = rng.choice([0.0, -0.0, -1.0], shape[1:])
    expected_largest, expected_places = jax.lax.top_k(scores, k)
    for name, ops in ONE_OF_EACH_WIDTH.items():
        largest, places = ops.top_k(scores, k, RowBatch.of(live))
        np.testing.assert_array_equal(places[:live], expected_places[:live], err_msg=name)
        np.testing.assert_array_equal(largest[:live], expected_largest[:live], err_msg=name)
        assert not places[live:].any()


@pytest.mark.parametrize(("tokens", "active", "experts", "live"), [(1, 8, 128, 1), (64, 2, 7, 50), (4, 1, 3, 0)])
def test_choices_are_sorted_as_xla_sorts_them(tokens, active, experts, live):
    chosen = np.random.default_rng(0).integers(0, experts, (tokens, active), np.int32)
    expected = Ops().sort_choices(chosen, experts, RowBatch.of(live))
    for ops in ONE_OF_EACH_WIDTH.values():
        jax.tree.map(np.testing.assert_array_equal, ops.sort_choices(chosen, experts, RowBatch.of(live)), expected)


def test_top_k_refuses_more_than_a_row_has():
    with pytest.raises(jax.errors.JaxRuntimeError, match="more scores than a row has"):
        jax.block_until_ready(ONE_OF_EACH_WIDTH["portable"].top_k(np.float32([[1, 2]]), 3, RowBatch.of(1)))
