"""A job on Ray Data. Replicas only compute records; the driver alone writes them, so a retry cannot write one twice."""

import dataclasses
import logging
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import ray
import ray.data

from pallasite.batch.entries import Entry
from pallasite.batch.errors import BatchError
from pallasite.batch.instructions import Instructions
from pallasite.batch.ray_attempts import Attempts
from pallasite.batch.ray_cluster import connected, replica_resources
from pallasite.batch.ray_engine import load_in_actor
from pallasite.batch.runners import Answers, JobRunner, ModelDigests
from pallasite.batch.window import JobProgress, answer
from pallasite.model.errors import CheckpointError, OptionError, PallasiteError
from pallasite.runtime.engine import Engine

CHUNKS_AT_ONCE = 4  # on each replica, so that new chunks fill the engine while the last answers of others trail off
MIN_CHUNK = 64  # entries; otherwise a chunk has one for each of the engine's slots
MAX_CHUNK_SIZE = 2**23  # characters
MAX_ATTEMPTS = 5  # at one chunk


@dataclass(frozen=True)
class RayRunner(JobRunner):
    address: str
    replicas: int

    def answer(self, instructions: Instructions, entries: Iterable[Entry], count: int) -> Answers:
        options = dataclasses.asdict(self.options)
        if (options.get("num_processes") or 1) > 1:
            raise OptionError("a replica on Ray runs on one node; leave out num_processes, or leave out --ray")
        devices = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
        folder = Path(self.name).expanduser()
        there = JobRunner(str(folder.absolute()) if folder.is_dir() else self.name, self.options)
        most = min(max(self.options.max_num_seqs, MIN_CHUNK), -(-count // (CHUNKS_AT_ONCE * self.replicas)))
        with connected(self.address, self.replicas):
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            resources = replica_resources(self.replicas, devices, nodes)
            attempts = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Attempts).remote()
            # The object store spills to disk, and the nodes need no shared file system.
            blocks: list[Any] = [ray.put(_packed(chunk)) for chunk in _chunks(entries, most)]
            results = _configured(ray.data.from_arrow_refs(blocks)).map_batches(
                _Replica,
                batch_size=None,
                batch_format="pyarrow",
                fn_constructor_args=(there, self.digests, instructions, attempts),
                compute=ray.data.ActorPoolStrategy(
                    size=self.replicas,
                    max_tasks_in_flight_per_actor=CHUNKS_AT_ONCE,
                    max_concurrent_calls_per_actor=CHUNKS_AT_ONCE,
                    enable_true_multi_threading=True,
                ),
                **resources,
            )
            yield JobProgress([])
            try:
                for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                    for result in _unpacked(table):
                        if isinstance(result, PallasiteError):
                            raise result
                        yield JobProgress(result)
            except ray.exceptions.RayError as error:
                raise BatchError(f"Ray gave up; run the job again to resume.\n{error}") from None


class _Replica:
    def __init__(self, runner: JobRunner, digests: ModelDigests, instructions: Instructions, attempts: Any) -> None:
        self._runner, self._digests, self._instructions = runner, digests, instructions
        self._attempts, self._loading = attempts, threading.Lock()
        self._engine: Engine | None = None

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        try:
            entries = [entry for chunk in _unpacked(table) for entry in chunk]
            if ray.get(self._attempts.begin.remote(entries[0].line)) > MAX_ATTEMPTS:
                raise BatchError(
                    f"replicas died {MAX_ATTEMPTS} times on lines {entries[0].line:,} to {entries[-1].line:,}, perhaps "
                    "for lack of memory; run the job again with fewer replicas or a lower kv_cache_memory_bytes"
                )
            steps = answer(self._loaded(), self._instructions, entries)
            return _packed([record for step in steps for record in step.records])
        except PallasiteError as error:  # as a value, it reaches the user without Ray's tracebacks around it
            return _packed(error)

    def _loaded(self) -> Engine:
        """On first use, so that a death while loading counts as an attempt."""
        with self._loading:
            if self._engine is None:
                self._check_is_the_jobs_model(self._runner.digests)
                engine = load_in_actor(self._runner.name, dataclasses.asdict(self._runner.options))
                self._check_is_the_jobs_model(ModelDigests.of_loaded(engine))  # its files may have changed meanwhile
                self._instructions.check_model(engine)
                self._engine = engine
            return self._engine

    def _check_is_the_jobs_model(self, digests: ModelDigests) -> None:
        if digests != self._digests:
            raise CheckpointError(
                f"{self._runner.name} differs between the nodes, or has changed since the job began; "
                "give each node the same files"
            )


def _chunks(entries: Iterable[Entry], most: int) -> Iterator[list[Entry]]:
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        if len(chunk) == most or (size := size + entry.size) >= MAX_CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _packed(value: Any) -> pyarrow.Table:
    """As one opaque cell: lines need not share their fields or types, as an Arrow table's rows must."""
    return pyarrow.table({"pickled": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpacked(table: pyarrow.Table) -> Iterator[Any]:
    return map(pickle.loads, table["pickled"].to_pylist())


def _configured(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False  # the job has its own
    dataset.context.execution_no_progress_timeout_s = -1  # a chunk of long answers may take any time
    dataset.context.max_consecutive_actor_init_deaths = MAX_ATTEMPTS
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return dataset
