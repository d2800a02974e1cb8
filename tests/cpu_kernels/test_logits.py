"""The passes over logits, native and in plain XLA, against NumPy."""

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.model.ops.reference import Ops

ALL_OPS = {**ONE_OF_EACH_WIDTH, "xla": Ops()}


@pytest.mark.parametrize("name", ALL_OPS)
@pytest.mark.parametrize("vocab_size", [2048, 3001])
def test_the_argmax_is_the_first_of_the_largest(name, vocab_size):
    scores = np.random.default_rng(0).normal(size=(40, vocab_size)).astype(np.float32)
    scores[:20] -= 10  # negative floats' bits are in the opposite order
    scores[10:30] = scores[10:30].round()  # ties
    scores[:3] = -np.inf
    scores[1, -1] = np.finfo(np.float32).min
    scores[2, [300, 700]] = -0.0, 0.0
    scores[3, 255] = np.inf
    scores[4, -1] = 100
    assert jax.jit(ALL_OPS[name].argmax)(scores).tolist() == scores.argmax(-1).tolist()


@pytest.mark.parametrize("vocab_size", [5, 1027])
@pytest.mark.parametrize("name", ALL_OPS)
def test_one_logit_that_is_not_finite_is_found_anywhere(name, vocab_size):
    logits = np.full((5, vocab_size), np.finfo(np.float32).min)
    logits[1, 0], logits[2, -1], logits[3, 3], logits[4] = np.inf, -np.inf, np.nan, np.nan
    assert jax.jit(ALL_OPS[name].all_finite)(logits).tolist() == [True, False, False, False, False]
    assert all(0 <= token < vocab_size for token in jax.jit(ALL_OPS[name].argmax)(logits).tolist())
