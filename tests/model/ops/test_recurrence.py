"""The ops of recurrent mixers: the reference against float64 arithmetic, and every other kind against the reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH as BUILDS
from scipy import special
from tiny import normal

from pallasite.model.layers.cache import FixedState
from pallasite.model.ops.checks.recurrence import (
    CHUNK_LENGTHS,
    convolution_error,
    delta_rule_error,
    random_states,
    state_batch,
)
from pallasite.model.ops.dense import DenseOps
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import NO_SLOT, DeltaRuleSpec, DeltaRuleWeights

BATCH = state_batch(CHUNK_LENGTHS, 32)


def expected_of(step, rows, slots):
    """A token at a time, in float64."""
    outputs, after = [], slots.astype(np.float64)
    for sequence, start_slot in enumerate(BATCH.start_slots[:-1]):
        state = np.zeros(slots.shape[1:]) if start_slot < 0 else slots[start_slot]
        for token in range(*BATCH.query_starts[sequence : sequence + 2]):
            state, output = step(state, rows[token].astype(np.float64))
            outputs.append(output)
            if BATCH.token_slots[token] >= 0:
                after[BATCH.token_slots[token]] = state
    return np.array(outputs), after


def test_convolution_goes_on_from_its_slot_and_keeps_states_where_it_is_told():
    x, weights, bias = normal(32, 7), normal(5, 4), normal(5)
    states = random_states(FixedState((3, 5)), BATCH)

    def step(history, row):
        window = np.vstack([history, row[:5]])
        y = (window * weights.T).sum(0) + bias
        return window[1:], y * special.expit(y)

    y, after = jax.jit(Ops().convolve, static_argnums=3)(x, weights.ravel(), bias, True, states, BATCH)
    expected, slots = expected_of(step, x, states.convolution)
    np.testing.assert_allclose(y[: len(expected)], expected, atol=1e-5)
    np.testing.assert_array_equal(after.convolution, slots)
    dense, _ = DenseOps(length=16).convolve(jnp.asarray(x), weights.ravel(), bias, True, states, BATCH)
    np.testing.assert_allclose(dense[: CHUNK_LENGTHS[0]], expected[: CHUNK_LENGTHS[0]], atol=1e-5)


@pytest.mark.parametrize("name", BUILDS)
def test_native_convolution_matches_the_reference(name):
    assert convolution_error(BUILDS[name]) < 1e-5
    assert convolution_error(BUILDS[name], channels=21, taps=3, bias=True, silu=False) < 1e-5


def test_a_recurrence_goes_on_from_its_slot_and_keeps_states_where_it_is_told():
    def step(state, row):
        return 0.5 * state + row, state.sum(0) * row

    x, states = normal(32, 3), random_states(FixedState((1, 1), (2, 3)), BATCH)
    y, after = jax.jit(Ops()._recur, static_argnums=0)(step, x, states, BATCH)
    expected, slots = expected_of(step, x, states.recurrence)
    np.testing.assert_allclose(y[: len(expected)], expected, atol=1e-5)
    np.testing.assert_allclose(after.recurrence, slots, atol=1e-5)
    dense, _ = DenseOps(length=16)._recur(step, x, states, BATCH)
    np.testing.assert_allclose(dense[: CHUNK_LENGTHS[0]], expected[: CHUNK_LENGTHS[0]], atol=1e-5)


@pytest.mark.parametrize("name", BUILDS)
def test_native_delta_rule_matches_the_reference(name):
    """Heads of 70 values have whole strips and a part of one, in every build."""
    assert delta_rule_error(BUILDS[name], DeltaRuleSpec(2, 6, 21, 70, eps=1e-3)) < 1e-5


@pytest.mark.parametrize("name", BUILDS)
def test_native_delta_rule_gives_the_same_bits_in_any_chunks(name):
    """A chunk's first token recalls in a pass of its own, and the others while the token before them is written."""
    spec, length = DeltaRuleSpec(2, 6, 21, 70, eps=1e-3), 13
    widths = spec.channels, spec.channels + spec.value_width, 2 * spec.value_heads
    inputs = [normal(length, width) for width in widths]
    weights = DeltaRuleWeights(normal(spec.value_heads) - 2, normal(spec.value_heads), normal(spec.value_size))
    delta_rule = jax.jit(BUILDS[name].delta_rule, static_argnums=6)

    def in_chunks(bounds):
        states, outputs = random_states(FixedState((1, 1), spec.state_shape), BATCH), []
        for start, end in itertools.pairwise(bounds):
            batch = state_batch([end - start], length)  # which leaves its last state in slot 0
            batch = batch._replace(start_slots=np.int32([0 if start else NO_SLOT, NO_SLOT]))
            y, states = delta_rule(*(np.roll(each, -start, axis=0) for each in inputs), weights, states, batch, spec)
            outputs.append(y[: end - start])
        return np.concatenate(outputs), states.recurrence[0]

    whole = in_chunks([0, length])
    assert np.isfinite(whole[0]).all()
    for bounds in ([0, 5, 7, length], range(length + 1)):
        for got, expected in zip(in_chunks(bounds), whole, strict=True):
            np.testing.assert_array_equal(got, expected)
