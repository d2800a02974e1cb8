"""Steering the residual stream and keeping hidden states, on the device. Which layers is data, so it never compiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, Stream
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops


class Taps(NamedTuple):
    """There is a depth before each layer, and one after the last. Row 0 stands for none, in both tables."""

    vectors: Float[Any, "vectors width"]
    vector_rows: Int[Any, "depths sequences"]
    kept_rows: Int[Any, "depths"]

    @classmethod
    def blank(cls, config: ModelConfig, sequences: int, vectors: int) -> "Taps":
        depths = len(config.layers) + 1
        rows = np.zeros((depths, sequences), np.int32), np.zeros(depths, np.int32)
        return cls(np.zeros((vectors, config.width), np.float32), *rows)


@dataclass
class Recorder:
    """A decoder's `Tap` for one step."""

    taps: Taps
    decoder: Decoder
    ops: Ops
    batch: FlatBatch
    kept: Float[Array, "kept tokens width"]

    def __call__(self, depth: int, stream: Stream) -> Stream:
        shown = stream = stream + self.taps.vectors[self.taps.vector_rows[depth][self.batch.sequence_ids]]
        if depth == self.decoder.span.stop and self.decoder.final_norm:  # as in transformers, the last is normed
            shown = self.decoder.final_norm(self.ops, stream, self.batch).astype(stream.dtype)
        self.kept = lax.dynamic_update_index_in_dim(self.kept, shown, self.taps.kept_rows[depth], 0)
        return stream
