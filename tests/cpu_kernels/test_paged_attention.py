"""Attention over each kind of page, on every build that this processor can run, against float64 arithmetic."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import EVERY_BUILD, INTEGER_CACHE_BUILDS, INTEGER_CACHE_WIDTHS, ONE_OF_EACH_WIDTH, ROUNDING_BUILDS
from scipy import special
from tiny import normal

from pallasite.model.ops.attention_types import AttentionSpec, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.cpu import PlainCpuOps

DISTINCT_OPS = {**ONE_OF_EACH_WIDTH, "xla-cpu": PlainCpuOps()}
on_integer_builds = pytest.mark.parametrize("name", INTEGER_CACHE_WIDTHS)


def dense_attention(qkv, angles, spec, cache_dtype):
    """One whole sequence, in float64, with keys and values rounded as the cache rounds them."""

    def rotated(x):
        low, high, cos, sin = *np.split(x, 2, -1), np.cos(angles)[:, None], np.sin(angles)[:, None]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def cached(x):
        if "float" in cache_dtype:
            return x.astype(jnp.dtype(cache_dtype)).astype(float)
        scale = np.abs(x).max(-1, keepdims=True) / (127 if cache_dtype == "int8" else 448)
        codes = np.rint(x / scale) if cache_dtype == "int8" else (x / scale).astype(jnp.float8_e4m3fn)
        return codes * scale.astype(float)

    q, k, v = np.split(qkv.reshape(len(qkv), -1, spec.head_size), [spec.heads, spec.heads + spec.kv_heads], 1)
    k, v = (np.repeat(cached(x), spec.heads // spec.kv_heads, 1).swapaxes(0, 1) for x in (rotated(k), v))
    as_multiplied = cached if cache_dtype == "bfloat16" else np.asarray
    scores = as_multiplied(rotated(q)).swapaxes(0, 1) @ k.swapaxes(1, 2) * spec.scale
    scores = spec.soft_cap * np.tanh(scores / spec.soft_cap) if spec.soft_cap else scores
    distance = np.arange(len(q)) - np.arange(len(q))[:, None]
    scores = scores + np.reshape(spec.alibi_slopes or 0, (-1, 1, 1)) * distance
    seen = (distance <= 0) & (distance > -(spec.window or 1e9))
    return (special.softmax(np.where(seen, scores, -np.inf), axis=-1) @ v).swapaxes(0, 1).reshape(len(q), -1)


def flat_batch(runs, tables, tokens):
    positions = np.concatenate([np.arange(*run) for run in runs])
    ids = np.repeat(np.arange(len(runs)), [end - start for start, end in runs])
    starts = np.cumsum([0, *(end - start for start, end in runs)])
    padding = (0, tokens - len(ids))
    pages = np.pad(tables[ids, positions // 32], padding, constant_values=-1)
    fields = np.pad(positions, padding), np.pad(ids, padding), pages, starts, [end for _, end in runs], tables
    return FlatBatch(*(np.asarray(field, np.int32) for field in fields)), ids, positions


ATTENTION_CASES = [
    (AttentionSpec(6, 2, 24, 0.2), "float32"),
    (AttentionSpec(14, 1, 80, 0.1, window=70), "float16"),
    (AttentionSpec(3, 3, 64, 0.3, soft_cap=2.0, alibi_slopes=(0.5, 0.01, 0.002)), "int8"),
    (AttentionSpec(4, 2, 128, 0.1, window=300), "fp8"),
]


@pytest.mark.parametrize(("spec", "cache_dtype"), ATTENTION_CASES, ids=[dtype for _, dtype in ATTENTION_CASES])
@pytest.mark.parametrize("name", DISTINCT_OPS)
def test_paged_attention_matches_dense_attention_with_nan_in_unused_pages(name, spec, cache_dtype):
    # A key that lies on a rounding boundary may fall either way, so the error is taken over the whole batch.
    assert attention_error(DISTINCT_OPS[name], spec, cache_dtype) < 2e-4


@pytest.mark.parametrize("name", ROUNDING_BUILDS)
@pytest.mark.parametrize(
    "spec", [AttentionSpec(15, 5, 64, 0.2), AttentionSpec(2, 2, 96, 0.1, 70, soft_cap=2.0, alibi_slopes=(0.5, 0.01))]
)
def test_attention_in_bfloat16_is_off_by_no_more_than_the_rounding_of_its_weights(name, spec):
    assert attention_error(EVERY_BUILD[name], spec, "bfloat16") < 2**-9


@on_integer_builds
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(15, 5, 64, 0.2),
        AttentionSpec(2, 2, 16, 0.3, window=70, soft_cap=2.0, alibi_slopes=(0.5, 0.01)),
        AttentionSpec(11, 1, 256, 0.06, window=300),
    ],
)
def test_a_cache_of_integers_is_nearer_the_truth_than_one_of_float16(name, spec):
    spec = replace(spec, head_size=max(spec.head_size, EVERY_BUILD[name].library.panel_width))
    integers, halves = (attention_error(EVERY_BUILD[name], spec, cache, "float64") for cache in ("int16", "float16"))
    assert integers < halves


@pytest.mark.parametrize("name", INTEGER_CACHE_BUILDS)
def test_every_build_that_multiplies_an_int8_cache_in_integers_matches_dense_attention(name):
    assert attention_error(EVERY_BUILD[name], AttentionSpec(6, 2, 64, 0.2, window=300), "int8") < 2e-4


SMALL_SPEC = AttentionSpec(2, 1, 64, 0.125)
QUERIES, KEY, VALUE = slice(0, 2), 2, 3


def attend_in_one_chunk(ops, heads, cache_dtype, spec=SMALL_SPEC, sinks=None):
    tokens, pages = len(heads), ops.new_pages(10, spec.kv_shape, cache_dtype)
    batch, _, _ = flat_batch([(0, tokens)], np.arange(10)[None], tokens)
    attended, _ = jax.jit(ops.attention, static_argnums=4)(heads.reshape(tokens, -1), None, pages, batch, spec, sinks)
    return np.asarray(attended)


def all_alike(heads):
    """The largest sums of both products."""
    heads[:] = 1


def opposite_keys(heads):
    heads[:, QUERIES], heads[:, KEY] = 1, np.sign(heads[:, KEY, :1])


def one_hot(heads):
    """The largest codes."""
    heads[:, QUERIES], heads[:, KEY, 1:] = 8 * np.eye(64)[0], 0


def peaked(heads):
    heads[:, QUERIES] *= 6


def faint_first_value_with_most_weight(heads):
    heads[:, QUERIES, 0], heads[0, KEY, 0] = 8, 10
    heads[0, VALUE] /= 1000


def tiny_and_huge(heads):
    heads[:, QUERIES] *= 1e5
    heads[:, KEY] *= 1e-5
    heads[:, VALUE] *= np.geomspace(1e-7, 1e7, len(heads))[:, None]


def zeros_among_them(heads):
    heads[1::3] = 0


def worst_row_error(ops, heads, cache_dtype):
    expected = dense_attention(heads.astype(float), np.zeros((len(heads), 32)), SMALL_SPEC, "float64")
    errors = np.linalg.norm(attend_in_one_chunk(ops, heads, cache_dtype) - expected, axis=1)
    return (errors / np.linalg.norm(expected, axis=1)).max()


@on_integer_builds
@pytest.mark.parametrize(
    "change",
    [all_alike, opposite_keys, one_hot, peaked, faint_first_value_with_most_weight, tiny_and_huge, zeros_among_them],
)
def test_attention_in_integers_neither_overflows_nor_loses_a_row(name, change):
    heads = normal(300, 4, 64)
    change(heads)
    assert worst_row_error(EVERY_BUILD[name], heads, "int16") < 2**-9


@on_integer_builds
@pytest.mark.parametrize("offset", [10, 100, 1000])
def test_an_outlier_in_every_key_costs_integers_less_than_float16(name, offset):
    heads = normal(300, 4, 64)
    heads[:, KEY, 5] += offset
    assert worst_row_error(EVERY_BUILD[name], heads, "int16") < worst_row_error(EVERY_BUILD[name], heads, "float16")


@on_integer_builds
@pytest.mark.parametrize("outlier", [30, 100, 300])
def test_outliers_in_different_channels_cost_in_proportion_to_both_lengths(name, outlier):
    heads = normal(300, 4, 64)
    heads[:, QUERIES, 3], heads[:, KEY, 3] = outlier, heads[:, KEY, 3] / outlier
    heads[:, KEY, 40], heads[:, QUERIES, 40] = outlier, heads[:, QUERIES, 40] / outlier
    usual_error_of_a_score = SMALL_SPEC.scale * outlier**2 / 100_000
    assert worst_row_error(EVERY_BUILD[name], heads, "int16") < 5 * usual_error_of_a_score


@on_integer_builds
def test_a_sink_takes_its_share_from_attention_in_integers(name):
    ops, heads, sinks = EVERY_BUILD[name], normal(300, 4, 64), np.float32([1, 5])
    expected = attend_in_one_chunk(PlainCpuOps(), heads, "float32", sinks=sinks)
    np.testing.assert_allclose(attend_in_one_chunk(ops, heads, "int16", sinks=sinks), expected, atol=1e-3)


@on_integer_builds
@pytest.mark.parametrize("head", [KEY, VALUE])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1e12])
def test_what_integers_cannot_hold_shows_as_nan_and_spares_rows_far_past_its_window(name, head, wrong):
    heads = normal(100, 4, 64)
    heads[0, head, 40] = wrong
    attended = attend_in_one_chunk(EVERY_BUILD[name], heads, "int16", replace(SMALL_SPEC, window=12))
    assert np.isnan(attended[:12]).all() and np.isfinite(attended[50:]).all()


@on_integer_builds
def test_pages_of_integers_are_no_larger_than_those_of_float16(name):
    pools = (EVERY_BUILD[name].new_pages(3, SMALL_SPEC.kv_shape, cache) for cache in ("int16", "float16"))
    integers, halves = (sum(part.nbytes for part in jax.tree.leaves(pool)) for pool in pools)
    assert integers == halves


@pytest.mark.parametrize(
    ("name", "cache_dtype", "head_size"),
    [
        *((name, cache_dtype, 22) for name in ONE_OF_EACH_WIDTH for cache_dtype in ("float16", "int8")),
        *(
            (name, cache_dtype, 3 * EVERY_BUILD[name].library.panel_width)
            for name in INTEGER_CACHE_BUILDS
            for cache_dtype in ("int16", "int8")
        ),
    ],
)
def test_a_few_tokens_have_the_bits_that_they_have_in_a_prompt(name, cache_dtype, head_size):
    """Three heads share each KV head, so these are tiles of one pass, tiles of two, and several tiles."""
    ops, spec, length = EVERY_BUILD[name], AttentionSpec(6, 2, head_size, 0.2, window=290), 300
    qkv, tables = normal(length, 10 * spec.head_size), np.arange(10)[None]
    attention, pages = jax.jit(ops.attention, static_argnums=4), ops.new_pages(10, spec.kv_shape, cache_dtype)
    whole, pages = attention(qkv, None, pages, flat_batch([(0, length)], tables, length)[0], spec)
    for count in range(1, 10):
        batch, _, _ = flat_batch([(length - count, length)], tables, length)
        few, pages = attention(np.roll(qkv, count, axis=0), None, pages, batch, spec)
        np.testing.assert_array_equal(few[:count], whole[-count:])


def attention_error(ops, spec, cache_dtype, expected_cache=None):
    """The largest of several steps, which read and decode three sequences."""
    lengths, errors = (530, 33, 65), []
    qkv = normal(3, 530, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
    angles = normal(530, spec.head_size // 2)
    rounding = expected_cache or cache_dtype
    expected = [dense_attention(qkv[s, :n], angles[:n], spec, rounding) for s, n in enumerate(lengths)]
    tables = np.random.default_rng(0).permutation(54).reshape(3, 18)
    all_ones = lambda part: np.full(part.nbytes, 255, np.uint8).view(part.dtype).reshape(part.shape)  # noqa: E731
    pages = jax.tree.map(all_ones, ops.new_pages(54, spec.kv_shape, cache_dtype))  # NaN in every float format
    steps = [[(0, 255), (0, 1), (0, 0)], [(255, 256), (1, 32), (0, 64)], [(256, 529), (32, 32), (64, 65)]]
    for runs in [*steps, [(529, 530), (32, 33), (65, 65)]]:
        tokens = 288 if runs in steps else 4
        batch, ids, positions = flat_batch(runs, tables, tokens)
        rows = np.pad(qkv[ids, positions], ((0, tokens - len(ids)), (0, 0)), constant_values=np.nan)
        rotation = Rotation(np.cos(angles[batch.positions]), np.sin(angles[batch.positions]))
        attended, pages = jax.jit(ops.attention, static_argnums=4)(rows, rotation, pages, batch, spec)
        wanted = np.stack([expected[s][p] for s, p in zip(ids, positions, strict=True)])
        errors.append(np.linalg.norm(np.asarray(attended)[: len(ids)] - wanted) / np.linalg.norm(wanted))
    return np.max(errors)
