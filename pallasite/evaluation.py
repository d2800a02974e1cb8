"""What compression costs: a model's predictions on a text, beside those of its original."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.model.decoder import Decoder
from pallasite.model.loaded import Model
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.batch import FlatBatch, RowBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import NO_SLOT

LOGIT_ROWS = 256  # at a time, so that memory grows with neither the window nor the text


@dataclass(frozen=True)
class Quality:
    scored_tokens: int
    weight_bytes: int
    perplexity: float
    original_perplexity: float | None = None
    perplexity_ratio: float | None = None
    mean_kl_divergence: float | None = None  # from the original's distribution, in nats
    top1_agreement: float | None = None


class Predictor:
    """Runs windows through a model's own kernels and a cache in its own format, `chunk` tokens at a time."""

    def __init__(self, model: Model, length: int, chunk: int) -> None:
        self.model, self._chunk = model, min(chunk, length)
        groups, pages = len(model.config.layer_groups.windows), -(-length // model.ops.page_size)
        self._tables = np.arange(groups * pages, dtype=np.int32).reshape(groups, 1, pages)
        self._pool = model.new_pool(groups * pages, state_slots=1)
        jit = functools.partial(jax.jit, static_argnums=0, compiler_options=model.ops.compiler_options or None)
        self._forward, self._logits = jit(_forward, donate_argnums=3), jit(_logits)

    def hidden(self, window: Int[np.ndarray, "length"]) -> Float[np.ndarray, "length width"]:
        model, parts = self.model, []
        for start in range(0, len(window), self._chunk):
            ids = window[start : start + self._chunk]
            batches = [self._batch(start, len(ids), table) for table in self._tables]
            hidden, self._pool = self._forward(model.ops, model.decoder, _padded(ids, self._chunk), self._pool, batches)
            parts.append(np.asarray(hidden)[: len(ids)])
        return np.concatenate(parts)

    def logits(self, hidden: Float[np.ndarray, "rows width"]) -> Float[Array, "logit_rows vocab"]:
        batch = RowBatch.of(len(hidden))
        return self._logits(self.model.ops, self.model.decoder, _padded(hidden, LOGIT_ROWS), batch)

    def _batch(self, start: int, count: int, table: Int[np.ndarray, "1 pages"]) -> FlatBatch:
        positions = np.arange(start, start + count, dtype=np.int32)
        pages = _padded(table[0, positions // self.model.ops.page_size], self._chunk, -1)
        fields = {
            "positions": _padded(positions, self._chunk),
            "sequence_ids": np.zeros_like(pages),
            "token_pages": pages,
            "query_starts": [0, count],
            "context_lengths": [start + count],
            "page_table": table,
            "start_slots": [0 if start else NO_SLOT],  # a recurrent state passes from chunk to chunk in the one slot
            "token_slots": np.where(np.arange(self._chunk) == count - 1, 0, NO_SLOT),
        }
        arrays: dict[str, Any] = {name: np.asarray(field, np.int32) for name, field in fields.items()}
        return FlatBatch(**arrays)


def evaluate(
    predictor: Predictor,
    original: Predictor | None,
    windows: Int[np.ndarray, "windows length"],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Quality:
    """Only the second half of each window is scored, so that every prediction has some context."""
    predictors, first = [predictor, original] if original else [predictor], windows.shape[1] // 2
    sums, count = np.zeros(4), 0
    for done, window in enumerate(windows):
        progress(done, len(windows))
        hiddens = [each.hidden(window)[:-1] for each in predictors]
        for start in range(first, len(window) - 1, LOGIT_ROWS):
            targets = window[start + 1 : start + 1 + LOGIT_ROWS]
            logits = [p.logits(h[start : start + LOGIT_ROWS]) for p, h in zip(predictors, hiddens, strict=True)]
            measures = np.asarray(_measure(logits[0], logits[-1], _padded(targets, LOGIT_ROWS)))
            sums, count = sums + measures[:, : len(targets)].sum(1, np.float64), count + len(targets)
    if not np.isfinite(sums).all():
        raise FloatingPointError("the model's activations overflowed; try --dtype float32")
    loss, original_loss, divergence, agreement = (sums / count).tolist()
    size = predictor.model.weight_bytes
    comparison = (math.exp(original_loss), math.exp(loss - original_loss), divergence, agreement) if original else ()
    return Quality(count, size, math.exp(loss), *comparison)


def _forward(
    ops: Ops, decoder: Decoder, ids: Int[Array, "tokens"], pool: list[KVPages], batches: list[FlatBatch]
) -> tuple[Float[Array, "tokens width"], list[KVPages]]:
    return decoder(ops, ids, pool, batches)


def _logits(
    ops: Ops, decoder: Decoder, hidden: Float[Array, "rows width"], batch: RowBatch
) -> Float[Array, "rows vocab"]:
    return decoder.logits(ops, hidden, batch)


@jax.jit
def _measure(
    logits: Float[Array, "rows vocab"], original_logits: Float[Array, "rows vocab"], targets: Int[Array, "rows"]
) -> Float[Array, "4 rows"]:
    own, original = jax.nn.log_softmax(logits), jax.nn.log_softmax(original_logits)
    losses = [-jnp.take_along_axis(each, targets[:, None], 1)[:, 0] for each in (own, original)]
    divergence = (jnp.exp(original) * (original - own)).sum(-1)
    return jnp.stack([*losses, divergence, own.argmax(-1) == original.argmax(-1)])


def _padded(rows: np.ndarray, count: int, value: int = 0) -> np.ndarray:
    return np.pad(rows, [(0, count - len(rows))] + [(0, 0)] * (rows.ndim - 1), constant_values=value)
