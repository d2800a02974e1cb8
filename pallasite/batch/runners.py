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
from pallasite.llm import LLM
from pallasite.model.checkpoints.snapshot import FolderSnapshot
from pallasite.model.errors import CheckpointError
from pallasite.model.hub import find_folder
from pallasite.runtime.options import EngineOptions

Answers = Generator[JobProgress, None, None]


class ModelDigests(NamedTuple):
    model: str
    named_templates: str

    @classmethod
    def of_loaded(cls, llm: LLM) -> "ModelDigests":
        engine = llm._engine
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
        snapshot = FolderSnapshot(find_folder(self.name, self.options.revision, weights), weights)
        return ModelDigests(snapshot.model_digest, snapshot.named_templates_digest)

    def answer(self, instructions: Instructions, entries: Iterable[Entry], count: int) -> Answers:
        """The first `JobProgress` is empty, and tells that the work begins."""
        with self.open() as llm:
            if ModelDigests.of_loaded(llm) != self.digests:
                raise CheckpointError(f"{self.name} changed while the job was starting; run the job again")
            instructions.check_model(llm._engine)
            yield JobProgress([])
            yield from answer(llm._engine, instructions, entries)

    def open(self) -> contextlib.AbstractContextManager[LLM]:
        return LLM(self.name, **dataclasses.asdict(self.options))


@dataclass(frozen=True)
class BorrowedRunner(JobRunner):
    llm: LLM

    @functools.cached_property
    def digests(self) -> ModelDigests:
        return ModelDigests.of_loaded(self.llm)

    def open(self) -> contextlib.AbstractContextManager[LLM]:
        return contextlib.nullcontext(self.llm)
