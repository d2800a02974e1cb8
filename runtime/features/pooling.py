"""Embeddings: the last layer's hidden states are folded into a few vectors as each chunk of a prompt is computed."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32, Float64

from pallasite.model.config import ModelConfig
from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.features.probes import Probe
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Attachment
from pallasite.runtime.scheduling.updates import SequenceUpdate

LAST_LAYER = -1
LEAST_NORM = 1e-12  # as in torch, so that a vector of zeros stays one


def last_layer_probe(config: ModelConfig) -> Probe:
    return Probe(kept_depths={LAST_LAYER: len(config.layers)}, vectors={})


class Pool:
    """One prompt's embedding so far: a vector for each of the model's pooling modes, whatever the length."""

    def __init__(self, modes: Sequence[str], positions: range, dimensions: int | None, normalize: bool) -> None:
        self._modes = modes
        self._positions = positions  # those that count
        self._dimensions = dimensions
        self._normalize = normalize
        self._next_position = positions.start
        self._folded: dict[str, Float64[np.ndarray, "width"]] = {}

    @property
    def needs_every_position(self) -> bool:
        return set(self._modes) != {"lasttoken"}

    def add(self, positions: range, states: Float32[np.ndarray, "positions width"]) -> None:
        """After a preemption, positions come again; they count once."""
        new = range(max(positions.start, self._next_position), positions.stop)
        if new:
            wide = states[-len(new) :].astype(np.float64)
            self._folded = {mode: _fold(mode, self._folded.get(mode), wide, new) for mode in self._modes}
            self._next_position = new.stop

    def embedding(self) -> Float32[np.ndarray, "dimensions"]:
        count = len(self._positions)
        total_weight = sum(self._positions) + count
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": total_weight}
        whole = np.concatenate([self._folded[mode] / divisors.get(mode, 1) for mode in self._modes])
        vector = whole[: self._dimensions]
        if self._normalize:
            vector = vector / max(float(np.linalg.norm(vector)), LEAST_NORM)
        return vector.astype(np.float32)


POOL = Attachment[Pool]()


class Pooling(Feature):
    """It comes after `Probes`, and takes the hidden states that those have put in an update."""

    def takes_part_in(self, plan: StepPlan) -> bool:
        return any(POOL.of(chunk.sequence) for chunk in plan.chunks)

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        pool = POOL.of(update.sequence)
        if pool is None or update.hidden_states is None:
            return update
        if not update.error:
            pool.add(update.positions, update.hidden_states[LAST_LAYER])
        return update._replace(hidden_states=None)


def _fold(
    mode: str, so_far: Float64[np.ndarray, "width"] | None, states: Float64[np.ndarray, "new width"], positions: range
) -> Float64[np.ndarray, "width"]:
    """The results are copies, so that they do not keep a chunk's rows alive."""
    if mode == "lasttoken":
        return states[-1].copy()
    if mode == "weightedmean":
        states = states * np.arange(positions.start + 1, positions.stop + 1)[:, None]
    rows = states if so_far is None else np.vstack([so_far, states])
    if mode == "cls":
        return rows[0].copy()
    if mode == "max":
        return rows.max(axis=0)
    return rows.cumsum(axis=0)[-1].copy()  # adds in the order of the tokens, so no bit depends on the chunks
