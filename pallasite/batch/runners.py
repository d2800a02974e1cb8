"""Answering a job's entries in this process, with a model that is loaded for it or lent to it."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax

from pallasite.batch.entries import Entry
from pallasite.batch.instructions import Instructions
from pallasite.batch.window import JobProgress, answer
from pallasite.llm import open_engine
from pallasite.model.checkpoints.opening import open_files
from pallasite.model.errors import CheckpointError
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.engine import Engine
from pallasite.runtime.startup import overrides_of

Answers = Generator[JobProgress, None, None]


class ModelDigests(NamedTuple):
    model: str
    named_templates: str

    @classmethod
    def of_loaded(cls, engine: Engine) -> "ModelDigests":
        snapshot = engine.blueprint.snapshot
        digest = snapshot.model_digest
        for name in sorted(engine.updated_tensors, key=repr):  # these are no longer the files' weights
            for part in jax.tree.leaves(engine.model.plain(name)):
                digest = hashlib.sha256(digest.encode() + part.tobytes()).hexdigest()
        return cls(digest, snapshot.named_templates_digest)


@dataclass(frozen=True)
class JobRunner:
    """Loads the model only when there is something to answer, and frees it afterwards."""

    name: str
    options: EngineOptions

    @functools.cached_property
    def digests(self) -> ModelDigests:
        weights = self.options.load_format != "dummy"
        snapshot = open_files(self.name, self.options.revision, weights, overrides_of(self.options)).snapshot
        return ModelDigests(snapshot.model_digest, snapshot.named_templates_digest)

    def answer(self, instructions: Instructions, entries: Iterable[Entry], count: int) -> Answers:
        """The first `JobProgress` is empty, and tells that the work begins."""
        with self.open() as engine:
            if ModelDigests.of_loaded(engine) != self.digests:
                raise CheckpointError(f"{self.name} changed while the job was starting; run the job again")
            instructions.check_model(engine)
            yield JobProgress([])
            yield from answer(engine, instructions, entries)

    def open(self) -> contextlib.AbstractContextManager[Engine]:
        return contextlib.closing(open_engine(self.name, dataclasses.asdict(self.options)))


@dataclass(frozen=True)
class BorrowedRunner(JobRunner):
    engine: Engine

    @functools.cached_property
    def digests(self) -> ModelDigests:
        return ModelDigests.of_loaded(self.engine)

    def open(self) -> contextlib.AbstractContextManager[Engine]:
        return contextlib.nullcontext(self.engine)
