"""Codes of 3, 5 and 6 bits, in the order of bits that takes the kernels the fewest instructions (matmul_codes.h).

A run of 32 codes has a 32-bit word for each bit of a code. The four bytes of a word are alike, and each belongs to
eight codes. The plain layout cuts every one of those into two planes. Here the bytes hold as many codes whole as fit,
and the bits that are left at their tops make the others. Codes of 2 and 4 bits lie like that already.
"""

import functools
import operator
from collections import Counter
from typing import Any

import numpy as np
from jaxtyping import UInt8, UInt32

Place = tuple[int, int]  # a word of the run, and a bit of its bytes
CODES = 8
WORDS_AT_ONCE = 1 << 17  # so that the steps between stay in the caches


def arrange(words: UInt32[np.ndarray, "panels words width"], planes: tuple[int, ...]) -> None:
    """From planes to fields, in place."""
    bits = sum(planes)
    moves = _moves(_in_planes(planes), _in_fields(bits))
    runs = words.reshape(len(words), -1, bits, words.shape[-1])
    count = max(1, WORDS_AT_ONCE // words[0].size)
    for first in range(0, len(words), count):
        by_word = np.moveaxis(runs[first : first + count], -2, 0)
        by_word[:] = _moved(by_word.copy(), moves)


def restored(codes: UInt8[Any, "*rows bytes"], planes: tuple[int, ...]) -> UInt8[Any, "*rows bytes"]:
    """From fields to planes, in NumPy or in JAX."""
    xp, bits = codes.__array_namespace__(), sum(planes)
    by_word = xp.moveaxis(codes.view(np.uint32).reshape(-1, bits), -1, 0)
    words = xp.stack(_moved(by_word, _moves(_in_fields(bits), _in_planes(planes))), axis=-1)
    return words.reshape(-1).view(np.uint8).reshape(codes.shape)


def _in_planes(planes: tuple[int, ...]) -> list[Place]:
    """Where each bit of each code lies, as in `split_planes` of model/formats/decoding.py."""
    return [
        (sum(planes[:plane]) + code % width, code // width * width + bit)
        for code in range(CODES)
        for plane, width in enumerate(planes)
        for bit in range(width)
    ]


def _in_fields(bits: int) -> list[Place]:
    whole = 8 // bits
    fields = [(word, field * bits + bit) for field in range(whole) for word in range(bits) for bit in range(bits)]
    tops = [(word, bit) for word in range(bits) for bit in range(whole * bits, 8)]
    return fields + tops


def _moves(sources: list[Place], targets: list[Place]) -> Counter[tuple[int, int, int]]:
    """The mask of the bits that go from one word to another, so many places up."""
    masks: Counter[tuple[int, int, int]] = Counter()
    for (source, source_bit), (target, target_bit) in zip(sources, targets, strict=True):
        masks[source, target, target_bit - source_bit] |= 0x01010101 << source_bit
    return masks


def _moved(by_word: UInt32[Any, "bits *runs"], moves: Counter[tuple[int, int, int]]) -> list[UInt32[Any, "*runs"]]:
    pieces: list[list[Any]] = [[] for _ in range(len(by_word))]
    for (source, target, up), mask in moves.items():
        piece = by_word[source] & np.uint32(mask)
        pieces[target].append(piece << up if up >= 0 else piece >> -up)
    return [functools.reduce(operator.or_, own) for own in pieces]
