"""Undoing what llama.cpp's converter does to tensors. A step changes a table of them by GGUF name, and reads none."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int

from pallasite.model.checkpoints.stored import Stored, join_outputs
from pallasite.model.errors import CheckpointError
from pallasite.model.formats.assembly import reordered
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import FLOAT32, MIXED, RUN

Tensors = dict[str, Stored]
Config = Mapping[str, Any]  # the contents of config.json
Step = Callable[[Tensors, Config], None]
Order = Int[np.ndarray, "size"]


def named(tensors: Tensors, *modules: str) -> Iterator[str]:
    """The names of these modules' weights and biases, in every layer."""
    return iter([name for name in tensors if module_of(name) in modules])


def module_of(name: str) -> str:
    return (name.split(".", 2)[-1] if name.startswith("blk.") else name).partition(".")[0]


def transposed_order(first: int, second: int, size: int = 1, repeats: int = 1) -> Order:
    """Taking these indices turns `[repeats, first, second, size]` into `[repeats, second, first, size]`."""
    return np.arange(repeats * first * second * size).reshape(repeats, first, second, size).swapaxes(1, 2).ravel()


def with_rows(stored: Stored, order: Order, count: int | None = None) -> Stored:
    """Only these of its `count` outputs, in this order."""
    axis = -1 if len(stored.shape) == 1 or stored.key.endswith("bias") else -2
    _check_size(stored, axis, count or len(order))
    if stored.format == MIXED:
        raise CheckpointError(f"the tensor {stored.label} must have the same type as the one that it is fused with")

    def read() -> Matrix:
        if axis == -1:
            return Matrix.of(stored.read().values[..., order])
        return stored.read().map_rows(lambda array: array.take(order, axis))

    shape = list(stored.shape)
    shape[axis] = len(order)
    return replace(stored, shape=tuple(shape), read=read)


def with_input_heads(stored: Stored, order: Order, head_size: int) -> Stored:
    """Its inputs in another order, a head at a time. Whole groups move, so nothing is rounded."""
    _check_size(stored, -1, len(order) * head_size)
    columns = (order[:, None] * head_size + np.arange(head_size)).ravel()
    format = stored.format
    if not format or not format.is_quantized:
        return replace(stored, read=lambda: Matrix.of(stored.read().values[:, columns]))
    if head_size % RUN:
        return replace(stored, read=lambda: reordered(stored.read(), np.argsort(columns)), is_reordered=True)
    stride = math.gcd(head_size, format.stride)

    def move(array: np.ndarray) -> np.ndarray:
        is_for_whole_row = array.shape[-1] == 1
        return array if is_for_whole_row else array.reshape(len(array), len(order), -1)[:, order].reshape(array.shape)

    return replace(stored, format=format.divided(stride), read=lambda: stored.read().divided(stride).map_rows(move))


def with_values(stored: Stored, change: Callable[[Any], Any], shape: tuple[int, ...] | None = None) -> Stored:
    """For small tensors, which are decoded to float32 first."""

    def read() -> Matrix:
        return Matrix.of(np.asarray(change(np.asarray(stored.read().dequantize(np.float32))), np.float32))

    return replace(stored, format=FLOAT32, shape=shape or stored.shape, read=read)


def fused(first: Stored, second: Stored) -> Stored:
    """The outputs of one and then of the other."""
    is_bias = first.key.endswith("bias")
    axis = -1 if is_bias else -2
    shape = list(first.shape)
    if len(shape) < 2 or second.shape != first.shape:
        raise CheckpointError(f"the tensors {first.label} and {second.label} differ in shape; download the file again")
    shape[axis] *= 2

    def read() -> Matrix:
        parts = [first.read(), second.read()]
        return Matrix.of(np.concatenate([part.values for part in parts], -1)) if is_bias else join_outputs(parts)

    if first.format == second.format:
        return replace(first, shape=tuple(shape), read=read)
    return replace(first, shape=tuple(shape), read=read, format=MIXED, parts=(first, second))


def fuse_modules(first: str, second: str, into: str) -> Step:
    def step(tensors: Tensors, config: Config) -> None:
        for name in named(tensors, first):
            if (other := name.replace(first, second)) in tensors:
                tensors[name.replace(first, into)] = fused(tensors.pop(name), tensors.pop(other))

    return step


fuse_experts = fuse_modules("ffn_gate_exps", "ffn_up_exps", into="ffn_gate_up_exps")


def part_rotary_pairs(tensors: Tensors, config: Config) -> None:
    """The file has each rotary pair of q and k side by side, where transformers has them half a head apart."""
    for module, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
        for name in named(tensors, module):
            _check_size(tensors[name], 0, config[heads] * config["head_dim"])
            tensors[name] = with_rows(tensors[name], transposed_order(config["head_dim"] // 2, 2, 1, config[heads]))


def lower_norms(tensors: Tensors, config: Config) -> None:
    """The file has added the one that transformers adds to a norm's scale."""
    for name in tensors:
        if name.endswith("norm.weight") and module_of(name) != "ssm_norm":
            tensors[name] = with_values(tensors[name], lambda scale: scale - 1)


def restore_decay_logs(tensors: Tensors, config: Config) -> None:
    for name in named(tensors, "ssm_a"):
        tensors[name] = with_values(tensors[name], lambda decay: np.log(-decay))


def transpose_floats(*modules: str) -> Step:
    """For families whose own checkpoints are `[inputs, outputs]`. Quantized matrices never are."""

    def step(tensors: Tensors, config: Config) -> None:
        for name in named(tensors, *modules):
            if name.endswith("weight") and not tensors[name].is_quantized:
                tensors[name] = _transposed(tensors[name])

    return step


def _transposed(stored: Stored) -> Stored:
    shape = (*stored.shape[:-2], *stored.shape[:-3:-1])
    return replace(stored, shape=shape, read=lambda: Matrix.of(stored.read().values.swapaxes(-1, -2)))


def _check_size(stored: Stored, axis: int, size: int) -> None:
    if stored.shape[axis] != size:
        raise CheckpointError(
            f"the tensor {stored.label} has the shape {stored.shape}, but the metadata calls for a side of {size}"
        )
