"""Times one layer of GLM-4.7-Flash's latent attention on the CPU, with each cache in turns. Run it when idle."""

import argparse
import time

import jax
import numpy as np

from pallasite.cpu_kernels.builds import INTEGER_CACHE_BUILDS
from pallasite.cpu_kernels.library import runnable_instruction_sets
from pallasite.model.layers.cache import PagedLatents
from pallasite.model.ops.checks.attention import flat_batch
from pallasite.model.ops.checks.latent_attention import random_inputs
from pallasite.model.ops.cpu.choice import fastest_build, ops_on
from pallasite.model.ops.latent_types import LatentSpec

GLM = LatentSpec(heads=20, rank=512, key_size=192, rotary_size=64, value_size=256, scale=1 / 16)
CONTEXT, TURNS = 4096, 15
WORKS = {  # the cached and the new tokens
    "The first 256 tokens": (0, 256),
    "The last 256 of 4,096": (CONTEXT - 256, 256),
    "Decoding at 512": (511, 1),
    "Decoding at 4,096": (CONTEXT - 1, 1),
}


class Layer:
    def __init__(self, ops, cache_dtype):
        self.attend = jax.jit(ops.latent_attention, static_argnums=5, donate_argnums=3)
        self.pages = PagedLatents(GLM.shape).new_pages(ops, CONTEXT // ops.page_size + 1, cache_dtype)

    def seconds(self, inputs, up, rotation, batch):
        start = time.perf_counter()
        _, self.pages = jax.block_until_ready(self.attend(inputs, up, rotation, self.pages, batch, GLM))
        return time.perf_counter() - start


def step_of(ops, cached, new):
    return jax.device_put((*random_inputs(GLM, new, "bfloat16"), flat_batch([(cached, new)], new, ops.page_size)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", choices=runnable_instruction_sets(), help="a build other than the fastest")
    build = parser.parse_args().kernels or fastest_build()[0]
    ops = ops_on(build, may_round_inputs=True)
    caches = ["float16", *(["scaled_int16"] if build in INTEGER_CACHE_BUILDS else []), "int8", "fp8"]
    layers = [Layer(ops, cache) for cache in caches]
    for layer in layers:
        layer.seconds(*step_of(ops, 0, CONTEXT))  # fills its pages
    print(f"| Milliseconds | {' | '.join(caches)} |\n|---{'|---' * len(caches)}|")
    for name, (cached, new) in WORKS.items():
        step = step_of(ops, cached, new)
        medians = np.median([[layer.seconds(*step) for layer in layers] for _ in range(TURNS)], axis=0)
        print(f"| {name} |", *(f"{seconds * 1e3:.3g} |" for seconds in medians), flush=True)


if __name__ == "__main__":
    main()
