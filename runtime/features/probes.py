"""Experiments on the residual stream: the hidden states that a request keeps, steers and patches."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from pallasite.model.config import ModelConfig
from pallasite.model.errors import RequestError
from pallasite.runtime.execution.model_runner import ModelRunner, Step
from pallasite.runtime.execution.taps import Taps, TapTables
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.features.patches import PatchedRows, patched_rows, position_salts
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Attachment, Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate

# The counts of vectors and of kept depths are rounded up to a power of this, so that few programs are compiled.
BUCKET_BASE = 4
FEW_VECTORS, MANY_VECTORS = 16, 256  # the first two buckets of vectors


@dataclass(frozen=True, eq=False)
class Probe:
    """What one request asks for. A depth counts the layers that the residual stream has passed."""

    kept_depths: Mapping[int, int]  # each under the layer number that the caller gave
    vectors: Mapping[int, Float[np.ndarray, "width"]]  # by depth
    patches: PatchedRows = field(default_factory=dict)

    @classmethod
    def of(cls, sequence: Sequence, config: ModelConfig) -> "Probe | None":
        params = sequence.params
        if not params.hidden_states and not params.steering and not params.patches:
            return None
        vectors: dict[int, Any] = {}
        for layer, vector in (params.steering or {}).items():
            depth = _checked_depth(layer, config, "steering")
            vectors[depth] = vectors.get(depth, 0) + _checked_vector(vector, layer, config)
        kept = {int(layer): _checked_depth(layer, config, "hidden_states") for layer in params.hidden_states or ()}
        patches = patched_rows(params.patches or (), config, sequence.num_prompt_tokens, sequence.max_length - 1)
        return cls(kept, vectors, patches)

    def attach(self, sequences: list[Sequence], request_id: str) -> None:
        salts = position_salts(self.patches)
        for sequence in sequences:
            PROBE.attach(sequence, self)
            sequence.cache_salt += self.cache_salt(f"{request_id} {sequence.index}")
            sequence.position_salts = salts

    def acts_at(self, positions: range) -> bool:
        return bool(self.kept_depths or self.vectors) or not self.patches.keys().isdisjoint(positions)

    def cache_salt(self, sequence_name: str) -> bytes:
        if self.kept_depths:  # every position must be computed, so no cached page may serve
            return f"kept by {sequence_name}".encode()
        if not self.vectors:
            return b""
        steering = b"".join(b"%8d" % depth + self.vectors[depth].tobytes() for depth in sorted(self.vectors))
        return hashlib.sha256(steering).digest()


PROBE = Attachment[Probe]()


class Probes(Feature):
    def __init__(self, runner: ModelRunner, usual_probe: Probe | None = None) -> None:
        """The programs for `usual_probe` are compiled in the warm-up, and any others on first use."""
        self._runner = runner
        self._usual_probe = usual_probe

    def takes_part_in(self, plan: StepPlan) -> bool:
        return any((probe := PROBE.of(chunk.sequence)) and probe.acts_at(chunk.positions) for chunk in plan.chunks)

    def before_forward(self, step: Step) -> None:
        probes = {place: probe for place, chunk in enumerate(step.plan.chunks) if (probe := PROBE.of(chunk.sequence))}
        step.taps = self._taps(probes, step.plan.chunks, self._runner.token_bucket(step.plan))

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        probe = PROBE.of(update.sequence)
        if probe is None or not probe.kept_depths:
            return update
        assert step.taps is not None
        kept, rows = np.asarray(step.hidden_states), step.taps.tables.kept_rows
        # Copies, so that one sequence's rows do not keep the whole step's alive.
        states = {layer: kept[rows[depth], chunk.token_rows].copy() for layer, depth in probe.kept_depths.items()}
        return update._replace(hidden_states=states)

    def warm_up(self) -> None:
        if self._usual_probe:
            for bucket in self._runner.programs.token_buckets:
                self._runner.warm_up_taps(bucket, self._taps({0: self._usual_probe}, [], bucket))

    def _taps(self, probes: Mapping[int, Probe], chunks: list[Chunk], token_bucket: int) -> Taps:
        """`probes` are by their chunk's place in the step."""
        programs = self._runner.programs
        steering = [(place, *entry) for place, probe in probes.items() for entry in probe.vectors.items()]
        patches = [
            (token_row, *entry)
            for place, probe in probes.items()
            if probe.patches
            for token_row, position in enumerate(chunks[place].positions, chunks[place].first_token_row)
            for entry in probe.patches.get(position, {}).items()
        ]
        kept_depths = sorted({depth for probe in probes.values() for depth in probe.kept_depths.values()})

        max_sequences = min(token_bucket, programs.capacity.num_slots)
        num_vectors = _vector_bucket(len(steering) + len(patches))
        tables = TapTables.blank(programs.model.config, max_sequences, token_bucket, 1 + num_vectors)
        for row, (place, depth, vector) in enumerate(steering, 1):
            tables.vectors[row] = vector
            tables.steering_rows[depth, place] = row
        for row, (token_row, depth, patch) in enumerate(patches, 1 + len(steering)):
            tables.vectors[row], tables.replaces[row] = patch
            tables.patch_rows[depth, token_row] = row
        tables.kept_rows[kept_depths] = range(1, len(kept_depths) + 1)
        num_kept = min(_next_power(len(kept_depths)), len(tables.kept_rows))
        return Taps(tables, 1 + num_kept)


def _vector_bucket(count: int) -> int:
    return FEW_VECTORS if count <= FEW_VECTORS else max(MANY_VECTORS, _next_power(count))


def _next_power(least: int) -> int:
    return next(BUCKET_BASE**power for power in range(32) if BUCKET_BASE**power >= least)


def _checked_depth(layer: int, config: ModelConfig, setting: str) -> int:
    count = len(config.layers)
    if not -count - 1 <= layer <= count:
        raise RequestError(
            f"{setting} has the layer {layer}, but they run from 0 (the embeddings) to {count}", param=setting
        )
    return int(layer) % (count + 1)


def _checked_vector(given: Any, layer: int, config: ModelConfig) -> Float[np.ndarray, "width"]:
    try:
        vector = np.array(given, np.float32)
    except (TypeError, ValueError):
        vector = np.zeros(0, np.float32)
    if vector.shape != (config.width,) or not np.isfinite(vector).all():
        raise RequestError(
            f"the steering for layer {layer} must be a vector of {config.width} finite numbers", param="steering"
        )
    return vector
