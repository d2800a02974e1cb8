"""Steering, patching and keeping the residual stream, on the device. Where is data, so a sweep never compiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, Stream
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops


class TapTables(NamedTuple):
    """A depth counts the layers that the stream has passed. Row 0 stands for none, in every table of rows."""

    vectors: Float[Any, "vectors width"]
    replaces: Bool[Any, "vectors"]  # whether a patch's vector takes the stream's place, or is added to it
    steering_rows: Int[Any, "depths sequences"]  # which of the vectors is added to all of a sequence's tokens
    patch_rows: Int[Any, "depths tokens"]  # which of them patches one token, after that
    kept_rows: Int[Any, "depths"]  # where among the kept hidden states the stream is written

    @classmethod
    def blank(cls, config: ModelConfig, num_sequences: int, num_tokens: int, num_vectors: int) -> "TapTables":
        num_depths = len(config.layers) + 1
        return cls(
            vectors=np.zeros((num_vectors, config.width), np.float32),
            replaces=np.zeros(num_vectors, bool),
            steering_rows=np.zeros((num_depths, num_sequences), np.int32),
            patch_rows=np.zeros((num_depths, num_tokens), np.int32),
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
        tables = self.tables
        stream = stream + tables.vectors[tables.steering_rows[depth][self.batch.sequence_ids]]
        patch_rows = tables.patch_rows[depth]
        stream = jnp.where(tables.replaces[patch_rows, None], 0, stream) + tables.vectors[patch_rows]
        kept = stream
        if depth == self.decoder.span.stop and self.decoder.final_norm:  # as in transformers, the last is normed
            kept = self.decoder.final_norm(self.ops, stream, self.batch).astype(stream.dtype)
        self.hidden_states = lax.dynamic_update_index_in_dim(self.hidden_states, kept, tables.kept_rows[depth], 0)
        return stream
