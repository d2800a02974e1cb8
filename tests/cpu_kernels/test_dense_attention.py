"""The attention kernels for training, against plain XLA and its own gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.cpu_kernels import library, machine
from pallasite.cpu_kernels.calls.dense_attention import dense_attention


def plain_attention(queries, keys, values, first_visible):
    keys, values = (jnp.repeat(each, queries.shape[1] // each.shape[1], axis=1) for each in (keys, values))
    tokens = jnp.arange(len(queries))
    visible = (first_visible[:, None] <= tokens) & (tokens <= tokens[:, None])
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", queries, keys), where=visible)
    return jnp.einsum("hqk,khd->qhd", weights, values)


@partial(jax.jit, static_argnums=0)
def with_gradients(attention, queries, keys, values, first_visible, gradient):
    attended, to_inputs = jax.vjp(lambda *inputs: attention(*inputs, first_visible), queries, keys, values)
    return attended, *to_inputs(gradient)


@pytest.mark.parametrize("instruction_set", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize(("lengths", "window", "kv_heads", "size"), [([1], 9, 6, 2), ([70, 1, 3, 131], 90, 2, 40)])
def test_packed_texts_are_attended_and_differentiated(instruction_set, lengths, window, kv_heads, size):
    positions = np.concatenate([np.arange(length) for length in lengths])
    first_visible = (np.arange(len(positions)) - np.minimum(positions, window - 1)).astype(np.int32)
    random = np.random.RandomState(0)
    queries, keys, values, gradient = (
        random.randn(len(positions), heads, size).astype(np.float32) for heads in (6, kv_heads, kv_heads, 6)
    )
    inputs = queries / 3, keys, values, first_visible, gradient
    native = partial(dense_attention, library.load(instruction_set, machine.usable_cores()))
    for ours, theirs in zip(with_gradients(native, *inputs), with_gradients(plain_attention, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
