"""Timing the decoder's layers under given ops, on the device alone."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from models import Config, blueprint_of, model_of_shapes

from pallasite.model.formats.weight_format import FORMATS
from pallasite.model.ops.checks.attention import flat_batch
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import WeightFormats

DISTINCT_LAYERS = 2  # the others share their weights, which saves memory; even so, no L2 cache holds them


def layer_timer(
    ops: Ops, config: Config, format: str, runs: Sequence[tuple[int, int]], layers: int
) -> Callable[[], float]:
    """Compile layers for sequences of (cached, new) tokens. The result times them, in microseconds a layer."""
    blueprint = blueprint_of(config | {"num_hidden_layers": layers, "vocab_size": 128})
    formats = WeightFormats(ops.dtype, format if FORMATS[format].is_quantized else None)
    model, tokens = model_of_shapes(blueprint, ops, formats, ops.dtype), sum(new for _, new in runs)
    batch = flat_batch(runs, tokens, ops.page_size, blueprint.config.context_length // ops.page_size)
    shapes, structure = jax.tree.flatten(model.decoder)
    pool = jax.eval_shape(lambda: model.new_pool(int(batch.page_table.max()) + 1))

    def step(pool: Any, weights: list[jax.Array], batch: Any) -> Any:
        batches = [batch] * len(blueprint.config.layer_groups.windows)
        return jax.tree.unflatten(structure, weights)(ops, np.arange(tokens) % 128, pool, batches)

    jitted = jax.jit(step, donate_argnums=0, compiler_options=ops.compiler_options or None)
    compiled = jitted.lower(pool, shapes, batch).compile()
    makers = [_noise(part.shape, part.dtype) for part in shapes]
    pool_makers = jax.tree.map(lambda part: _noise(part.shape, part.dtype), pool)

    def microseconds() -> float:
        copy = cache(lambda make, _: make())
        weights = [copy(make, makers[:index].count(make) % DISTINCT_LAYERS) for index, make in enumerate(makers)]
        state, inputs, means = jax.tree.map(lambda make: make(), pool_makers), jax.device_put(batch), []
        for calls in (3, *[max(1, min(20, 4096 // tokens))] * 3):
            start = time.perf_counter()
            for _ in range(calls):
                hidden, state = compiled(state, weights, inputs)
            hidden.block_until_ready()
            means.append((time.perf_counter() - start) / calls)
        return round(min(means) / layers * 1e6, 1)

    return microseconds


@cache
def _noise(shape: tuple[int, ...], dtype: Any) -> Callable[[], jax.Array]:
    """A compiled source of noise. Tensor cores run faster on zeros than on real numbers."""

    def make() -> jax.Array:
        if dtype == jnp.uint32:  # pairs of float16 scales, or zero points
            return jnp.full(shape, 0x18401840, dtype)
        mixed = jnp.arange(math.prod(shape), dtype=jnp.uint32) * jnp.uint32(2654435761)
        mixed = (mixed ^ mixed >> 15) * jnp.uint32(2246822519)
        values = mixed >> 8 if jnp.issubdtype(dtype, jnp.integer) else (mixed.astype(jnp.float32) / 2.0**31 - 1) / 32
        return values.reshape(shape).astype(dtype)

    return jax.jit(make).lower().compile()
