"""The passes over logits, native and in plain XLA, against NumPy."""

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH
from sorting import sorted_choice

from pallasite.model.ops.draw_types import DrawSettings
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.reference.draw import gumbel_noise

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


def random_settings(rng, rows):
    return DrawSettings(
        key=rng.integers(0, 2**32, (rows, 2), np.uint32),
        positions=rng.integers(0, 2**20, rows, np.int32),
        temperature=rng.choice(np.float32([0, 1e-30, 0.7, 1, 1, 5, 1e30]), rows),
        min_p=rng.choice(np.float32([0, 0, 0, 0.1]), rows),
        top_k=rng.choice(np.int32([0, 0, 1, 2, 20, 700, 2**31 - 1]), rows),
        top_p=rng.choice(np.float32([0, 0.313, 0.937, 1, 1]), rows),
    )


@pytest.mark.parametrize("vocab_size", [5, 1024, 3001])
@pytest.mark.parametrize("name", ALL_OPS)
def test_a_draw_chooses_what_a_sort_does(name, vocab_size):
    rng, rows = np.random.default_rng(0), 600
    scores = rng.normal(0, 2, (rows, vocab_size)).astype(np.float32)
    scores[::3] = scores[::3].round()  # ties
    scores[::5] = np.sort(scores[::5])  # the best lie at the very end, and whole blocks under any floor
    scores[::7, :-3] = -np.inf  # as under a grammar
    settings = random_settings(rng, rows)
    noise = np.asarray(jax.jit(gumbel_noise, static_argnums=2)(settings.key, settings.positions, vocab_size))
    expected = [sorted_choice(*row) for row in zip(scores, noise, *settings[2:], strict=True)]
    assert jax.jit(ALL_OPS[name].draw)(scores, settings).tolist() == expected


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_draw_from_scores_that_overflowed_ends_within_the_row(name):
    rng, rows, vocab_size = np.random.default_rng(0), 600, 300
    scores = rng.normal(0, 50, (rows, vocab_size)).astype(np.float32)
    is_spoiled = rng.random(scores.shape) < rng.choice([0.01, 0.5, 1], (rows, 1))
    scores = np.where(is_spoiled, rng.choice(np.float32([np.nan, np.inf, -np.inf]), (rows, 1)), scores)
    tokens = jax.jit(ALL_OPS[name].draw)(scores, random_settings(rng, rows))
    assert all(0 <= token < vocab_size for token in tokens.tolist())
