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


class TapTables(NamedTuple):
    """A depth counts the layers that the stream has passed. Row 0 stands for none, in both tables of rows."""

    vectors: Float[Any, "vectors width"]
    vector_rows: Int[Any, "depths sequences"]  # which of the vectors is added
    kept_rows: Int[Any, "depths"]  # where among the kept hidden states the stream is written

    @classmethod
    def blank(cls, config: ModelConfig, num_sequences: int, num_vectors: int) -> "TapTables":
        num_depths = len(config.layers) + 1
        return cls(
            vectors=np.zeros((num_vectors, config.width), np.float32),
            vector_rows=np.zeros((num_depths, num_sequences), np.int32),
            kept_rows=np.zeros(num_depths, np.int32),
        )


class Taps(NamedTuple):
    tables: TapTables
    num_kept_rows: int


@dataclass
class TapRecorder:
    """A decoder's `Tap` for one step."""

    tables: TapTables
    decoder: Decoder
    ops: Ops
    batch: FlatBatch
    hidden_states: Float[Array, "kept tokens width"]

    def __call__(self, depth: int, stream: Stream) -> Stream:
        vector_rows = self.tables.vector_rows[depth][self.batch.sequence_ids]
        stream = stream + self.tables.vectors[vector_rows]
        kept = stream
        if depth == self.decoder.span.stop and self.decoder.final_norm:  # as in transformers, the last is normed
            kept = self.decoder.final_norm(self.ops, stream, self.batch).astype(stream.dtype)
        self.hidden_states = lax.dynamic_update_index_in_dim(self.hidden_states, kept, self.tables.kept_rows[depth], 0)
        return stream
