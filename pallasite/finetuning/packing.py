"""Examples laid end to end in batches of one shape, so that a run compiles once and computes little padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from pallasite.finetuning.examples import Example
from pallasite.model.training.lora_training import PackedBatch

BATCH_TOKENS = 512  # enough rows for a product to run at full speed; more would only take memory
LENGTH_STEP = 32
OPEN_ROWS = 64  # an example goes into the first of so many unfinished rows that has room for it
TRIAL_EXAMPLES = 512
ATTENTION_COST = 1 / 2048  # of each token of a row, to each other token, beside the rest of a token's work

Row = list[Example]


@dataclass(frozen=True)
class Packer:
    length: int  # of a row
    num_rows: int  # in a batch
    shares_rows: bool

    @classmethod
    def fitted(cls, examples: Sequence[Example], batch_size: int, context_length: int, shares_rows: bool) -> Self:
        """The shape that makes the least work of these examples, in batches no larger than a step."""
        longest = max(map(len, examples))
        most_tokens = min(BATCH_TOKENS, batch_size * sum(map(len, examples)) // len(examples))
        shortest = longest + -longest % LENGTH_STEP
        lengths = range(shortest, max(shortest, most_tokens) + 1, LENGTH_STEP)
        sample = examples[:: -(-len(examples) // TRIAL_EXAMPLES)]

        def work(packer: Self) -> float:
            return len(packer.rows(sample)) * packer.length * (1 + packer.length * ATTENTION_COST)

        choices = (cls(min(each, context_length), max(1, round(most_tokens / each)), shares_rows) for each in lengths)
        return min(choices, key=work)

    def rows(self, examples: Sequence[Example]) -> list[Row]:
        rows: list[Row] = []
        room: list[int] = []
        for example in examples:
            open_rows = range(max(0, len(rows) - OPEN_ROWS), len(rows)) if self.shares_rows else ()
            index = next((index for index in open_rows if room[index] >= len(example)), len(rows))
            if index == len(rows):
                rows.append([])
                room.append(self.length)
            rows[index].append(example)
            room[index] -= len(example)
        return rows

    def batches(self, rows: Sequence[Row]) -> Iterator[PackedBatch]:
        for first in range(0, len(rows), self.num_rows):
            shape = self.num_rows, self.length
            batch = PackedBatch(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool))
            for index, row in enumerate(rows[first : first + self.num_rows]):
                used = sum(map(len, row))
                batch.token_ids[index, :used] = np.concatenate([example.token_ids for example in row])
                batch.positions[index, :used] = np.concatenate([np.arange(len(example)) for example in row])
                batch.is_learned[index, :used] = np.concatenate([example.is_learned for example in row])
            yield batch


@dataclass(frozen=True)
class Schedule:
    """Which rows each step trains on. It follows from the seed alone, so a resumed run finds its place again."""

    packer: Packer
    examples: Sequence[Example]
    batch_size: int
    seed: int

    def steps(self, epoch: int) -> list[list[Row]]:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.examples))
        rows = self.packer.rows([self.examples[index] for index in order.tolist()])
        num_batches = -(-len(rows) // self.packer.num_rows)
        num_steps = min(num_batches, -(-len(self.examples) // self.batch_size))
        ends = [num_batches * step // num_steps * self.packer.num_rows for step in range(num_steps + 1)]
        return [rows[start:stop] for start, stop in pairwise(ends)]
