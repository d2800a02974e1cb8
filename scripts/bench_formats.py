"""Times the CPU's products in each weight format, on random matrices that outgrow the caches. Run it when idle."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

from pallasite.cpu_kernels.library import runnable_instruction_sets
from pallasite.model.formats.catalog import format_named
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.cpu.choice import fastest_build, ops_on
from pallasite.model.ops.cpu.products import share_read
from pallasite.plan.peaks import cpu_stream

FORMATS = (
    "bfloat16 float16 int8 fp8 fp8_g128 int4 int4_g128_float16_zeros nf4 mxfp4 nvfp4 "
    "q8_0 q6_k q5_k q4_k q4_0 iq4_xs q3_k q2_k"
)
WIDTH, MATRICES, TURNS = 3072, 48, 15
PROMPT_MATRICES = 4  # a prompt's products do not wait for memory


def chain_of(ops, matrices, rows):
    """A call that multiplies by each matrix in turn, as a step does."""

    @jax.jit
    def products(x, matrices):
        for matrix in matrices:
            x = ops.linear(x, matrix, RowBatch.of(rows))
        return x

    x = jax.random.normal(jax.random.key(0), (rows, WIDTH), jnp.float32)
    return lambda: products(x, matrices)


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def figures(ops, name, stream, bytes_streamed):
    """One row's share of the bandwidth, and the weights multiplied a second by 1, 16 and 512 rows."""
    matrix = random_matrix((WIDTH, WIDTH), format_named(name))
    matrices = [ops.pack(matrix) for _ in range(MATRICES)]
    bytes_read = MATRICES * ops.packed_bytes(matrix) * share_read(ops.library, matrix)
    one, sixteen = chain_of(ops, matrices, 1), chain_of(ops, matrices, 16)
    prompt = chain_of(ops, matrices[:PROMPT_MATRICES], 512)
    repeats = max(round(bytes_streamed / bytes_read), 1)
    turns = [(seconds(stream), seconds(one, repeats), seconds(sixteen), seconds(prompt)) for _ in range(TURNS)]
    share = statistics.median(bytes_read / turn[1] / (bytes_streamed / turn[0]) for turn in turns)
    _, *times = map(statistics.median, zip(*turns, strict=True))
    counts = (MATRICES, 16 * MATRICES, 512 * PROMPT_MATRICES)
    return share, [count * WIDTH**2 / each for count, each in zip(counts, times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS.split())
    parser.add_argument("--kernels", choices=runnable_instruction_sets(), help="a build other than the fastest")
    args = parser.parse_args()
    ops, stream = ops_on(args.kernels or fastest_build()[0], may_round_inputs=True), cpu_stream()
    print("| Format | Share of the bandwidth | One row | 16 rows | 512 rows |\n|---|---|---|---|---|")
    for name in args.formats:
        share, rates = figures(ops, name, *stream)
        print(f"| `{name}` | {share:.0%} |", *(f"{rate / 1e9:.0f} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
