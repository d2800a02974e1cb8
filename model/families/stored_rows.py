"""Tensors whose outputs are stored in another order than the blocks want them in."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class StoredRows(NamedTuple):
    sizes: tuple[int, ...]  # the outputs of each stored module
    order: Int[np.ndarray, "outputs"]  # for each of the block's outputs, its number among all the stored ones


def taken_in_turns(size: int, parts: int, run: int) -> Int[np.ndarray, "parts size_of_one"]:
    """The rows of each part, where `size` rows hold `run` of one part, then `run` of the next, and so on around."""
    return np.arange(size).reshape(-1, parts, run).swapaxes(0, 1).reshape(parts, -1)
