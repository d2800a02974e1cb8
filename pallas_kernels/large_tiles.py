"""The tile of Hopper's product for many rows. It follows from the sizes, since an idle core is the main loss."""

import math
from typing import NamedTuple

ROWS = 128  # of every tile
LINE_BYTES = 128  # a row's part in one step of the pipeline, and in one store
# For each width: its stages, and the estimated time of a step. Narrow tiles read more for the same arithmetic.
WIDTHS = {256: (4, 1.0), 192: (4, 0.8), 128: (6, 0.58)}
STORING_STEPS = 4  # a tile's results take about as long as this many steps
FEWEST_STORED = LINE_BYTES // 2  # outputs of 16 bits


class LargeTile(NamedTuple):
    outputs: int  # counting a gate's
    stages: int
    team: int  # blocks on neighbouring rows, which fetch each tile of weights once for all
    splits: int  # of the inputs


def best_large_tile(
    rows: int, outputs: int, row_bytes: int, parts: int, may_split: bool, cores: int
) -> LargeTile | None:
    """Of the tiles that divide a product, the one whose busiest core ends first. A gated product has two `parts`."""
    team = 1 if rows % (2 * ROWS) else 2

    def divides(tile: LargeTile) -> bool:
        pairs = (rows, ROWS), (outputs, tile.outputs), (tile.outputs, FEWEST_STORED * parts)
        return all(size % share == 0 for size, share in (*pairs, (row_bytes, LINE_BYTES * tile.splits)))

    def time(tile: LargeTile) -> float:
        turns = math.ceil((rows // ROWS) * (outputs // tile.outputs) * tile.splits / cores)
        steps = row_bytes // LINE_BYTES // tile.splits + STORING_STEPS * tile.splits
        return turns * steps * WIDTHS[tile.outputs][1]

    split_counts = (1, 2, 4) if may_split else (1,)
    tiles = [LargeTile(width, stages, team, splits) for width, (stages, _) in WIDTHS.items() for splits in split_counts]
    return min(filter(divides, tiles), key=time, default=None)
