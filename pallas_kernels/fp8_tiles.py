"""The tile of Hopper's fp8 product. It follows from the sizes, since an idle core is the main loss."""

import math
from typing import NamedTuple

from pallasite.pallas_kernels.weight_layout import CHUNK

ROWS = 128  # of every tile
STORE_BYTES = 128  # of each row, in one copy of results
# For each width: its stages, and the estimated time of a step. Narrow tiles read more for the same arithmetic.
WIDTHS = {256: (4, 1.0), 192: (4, 0.8), 128: (6, 0.58)}
STORING_STEPS = 4  # a tile's results are reckoned to take as long as this many steps
FEWEST_STORED = STORE_BYTES // 2  # outputs of 16 bits


class Fp8Tile(NamedTuple):
    outputs: int  # counting a gate's
    stages: int
    team: int  # blocks on neighbouring rows, which fetch each tile of weights once for all
    splits: int  # of the inputs


def best_fp8_tile(rows: int, outputs: int, inputs: int, parts: int, may_split: bool, cores: int) -> Fp8Tile | None:
    """Of the tiles that divide a product, the one whose busiest core ends first. A gated product has two `parts`."""
    team = 1 if rows % (2 * ROWS) else 2

    def divides(tile: Fp8Tile) -> bool:
        has_whole_tiles = rows % ROWS == outputs % tile.outputs == inputs % (CHUNK * tile.splits) == 0
        return has_whole_tiles and tile.outputs % (FEWEST_STORED * parts) == 0

    def time(tile: Fp8Tile) -> float:
        turns = math.ceil((rows // ROWS) * (outputs // tile.outputs) * tile.splits / cores)
        steps = inputs // CHUNK // tile.splits + STORING_STEPS * tile.splits
        return turns * steps * WIDTHS[tile.outputs][1]

    split_counts = (1, 2, 4) if may_split else (1,)
    tiles = [Fp8Tile(width, stages, team, splits) for width, (stages, _) in WIDTHS.items() for splits in split_counts]
    return min(filter(divides, tiles), key=time, default=None)
