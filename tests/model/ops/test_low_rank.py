"""Each row's own adapter, on every build of the native kernel and in plain XLA, against float64 arithmetic."""

from itertools import product

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH as BUILDS

from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.low_rank_types import FactorStack, SlotTerms
from pallasite.model.ops.reference import Ops

PARTS, INPUTS, MAX_RANK = (37, 5, 64), 75, 7
RANKS = np.array([[7, 7, 7], [1, 0, 4], [0, 0, 0], [3, 6, 2]], np.int32)  # of each slot's parts
INDEX = 1  # of the matrix, in a stack of three


def terms_of(experts, stale, dtype=np.float32):
    """`stale` fills all that must not count: other matrices, and whatever lies past a rank."""
    random = np.random.default_rng(experts)
    a = np.full((3, len(RANKS), experts, len(PARTS), MAX_RANK, INPUTS), stale, dtype)
    b = np.full((3, len(RANKS), experts, MAX_RANK, sum(PARTS)), stale, dtype)
    for (slot, part), rank in np.ndenumerate(RANKS):
        a[INDEX, slot, :, part, :rank] = random.standard_normal((experts, rank, INPUTS))
        b[INDEX, slot, :, :rank, columns_of(part)] = random.standard_normal((experts, rank, PARTS[part]))
    ranks = np.stack([np.full_like(RANKS, MAX_RANK), RANKS, np.full_like(RANKS, MAX_RANK)])
    return SlotTerms(FactorStack(a, b, ranks), np.int32(INDEX), PARTS)


def columns_of(part):
    return slice(sum(PARTS[:part]), sum(PARTS[: part + 1]))


def rows_of(count):
    random = np.random.default_rng(count)
    x, y = (random.standard_normal((count, size), np.float32) for size in (INPUTS, sum(PARTS)))
    return x, y, random.integers(-1, len(RANKS), count, np.int32)


def added(ops, y, x, terms, batch):
    return np.asarray(jax.jit(ops.add_low_rank)(y, x, terms, batch))


@pytest.mark.parametrize("group_sizes", [None, (9, 0, 22, 1), (140, 0, 0, 133)], ids=["dense", "experts", "long"])
@pytest.mark.parametrize(("name", "dtype"), [*product(BUILDS, ("float32", "float16")), ("xla", "float32")])
def test_each_row_gets_the_term_of_its_own_slot_and_expert(name, dtype, group_sizes):
    live = sum(group_sizes or [32])
    x, y, slots = rows_of(live + 3)
    x[live:] = np.nan
    terms = terms_of(len(group_sizes or [1]), stale=1e3 if name == "xla" else np.nan, dtype=dtype)
    batch = ExpertBatch.of(np.array(group_sizes, np.int32)) if group_sizes else RowBatch.of(live)

    got = added(BUILDS.get(name, Ops()), y, x, terms, batch._replace(adapter_slots=slots))

    expected = y[:live].astype(np.float64)
    for row, expert in enumerate(np.repeat(range(len(group_sizes or [1])), group_sizes or live)):
        for part, rank in enumerate(RANKS[slots[row]] if slots[row] >= 0 else ()):
            a, b = (factors[INDEX, slots[row], expert].astype(np.float64) for factors in terms.stack[:2])
            expected[row, columns_of(part)] += a[part, :rank] @ x[row] @ b[:rank, columns_of(part)]
    np.testing.assert_allclose(got[:live], expected, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(got[:live][slots[:live] < 0], y[:live][slots[:live] < 0])


@pytest.mark.parametrize("name", BUILDS)
def test_a_row_has_the_same_bits_alone_as_among_others(name):
    x, y, slots = rows_of(23)
    terms = terms_of(1, stale=np.nan)
    together = added(BUILDS[name], y, x, terms, RowBatch.of(23)._replace(adapter_slots=slots))
    for row in map(slice, range(23), range(1, 24)):
        alone = added(BUILDS[name], y[row], x[row], terms, RowBatch.of(1)._replace(adapter_slots=slots[row]))
        np.testing.assert_array_equal(alone, together[row])
