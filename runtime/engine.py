"""The engine: it loads the models, admits requests from any thread, and keeps a working loop."""

import gc
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from pallasite.model.errors import OptionError, PallasiteError
from pallasite.model.loaded import Model
from pallasite.model.loading import Blueprint, Progress
from pallasite.model.weights import Name, Source
from pallasite.runtime import memory, placement
from pallasite.runtime.admission import Admission, Prompt
from pallasite.runtime.drafters import LookupDrafter, ModelDrafter
from pallasite.runtime.execution import forks
from pallasite.runtime.execution.compilation_cache import persist_compilations
from pallasite.runtime.loop import Loop
from pallasite.runtime.options import EngineOptions
from pallasite.runtime.programs import Programs, Sizes, geometry_of
from pallasite.runtime.request import Request, Sample
from pallasite.runtime.runner import Runner, follow
from pallasite.runtime.sampling_params import SamplingParams
from pallasite.runtime.speculation import ACCELERATOR_BALANCE_ROWS, CPU_BALANCE_ROWS, Drafter, Speculator
from pallasite.runtime.tokenizer import Tokenizer

DRAFT_OVERHEAD = 2  # a small model reads its weights at about half the rate of a large one

_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


class Engine:
    """Any thread may add and abort requests, and call `step`.

    With several hosts, only the leader gets an engine: the others follow it from within, and exit when it closes.
    """

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions, progress: Progress | None = None) -> None:
        forks.refuse_forked_child()
        self.options = options
        memory.claim_gpu_share(options.gpu_memory_utilization)
        # JAX lets only the leader write the cache, and on GPUs the hosts tune each shared program together, so the
        # others would wait for a leader that had skipped its compilation.
        if options.num_processes == 1:
            persist_compilations()
        self.hosts = placement.meet_hosts(options)
        try:
            self._start(model, progress)
        except BaseException as error:
            placement.fail_together(self.hosts, f"the engine failed or was interrupted ({error!r})", error)
            raise

    def _start(self, model: str | os.PathLike[str], progress: Progress | None) -> None:
        options, speculation = self.options, self.options.speculation
        groups = placement.device_groups(options)
        self.devices = [device for group in groups for device in group.devices]
        self.blueprint = blueprint = Blueprint.find(model, options.revision, dummy=options.load_format == "dummy")
        placement.check_agreement(self.hosts, options, blueprint.config)
        config = blueprint.config
        self.context_length = options.max_model_len or config.context_length
        if self.context_length > config.context_length:
            raise OptionError(
                f"max_model_len is {self.context_length:,}, past the model's {config.context_length:,}; lower it"
            )
        self.admission = Admission(blueprint.folder, config, self.context_length, options)
        draft = self._find_draft(speculation.model, speculation.revision) if speculation and speculation.model else None
        self._reclaim_memory()
        self.model = blueprint.load(
            groups, options.dtype, options.quantization, options.kv_cache_dtype, options.kernels, progress
        )
        self._draft_model = None
        if draft and speculation:
            self._draft_model = draft.load(
                groups[-1:], "auto", speculation.quantization, options.kv_cache_dtype, options.kernels, progress
            )
        self.updated_tensors = set[Name]()
        self.lock = threading.RLock()
        self._arrivals: deque[Sample] = deque()
        self._aborts: deque[Sample] = deque()
        self._live: set[Sample] = set()
        self._loop: Loop | None = None
        self._closed = False
        self.loop  # noqa: B018  (a pool that does not fit is refused now, not at the first request)
        _engines.add(self)

    @property
    def loop(self) -> Loop:
        """Built anew after an interrupted step, whose donated pool is lost, or after the pool was given up."""
        with self.lock:
            if self._closed:
                raise PallasiteError("this LLM is closed; make a new one")
            if self._loop is None:
                self._loop = self._new_loop()
            return self._loop

    def request(self, prompt: Prompt, params: SamplingParams, name: str = "the prompt") -> Request:
        """Check a request. It does not run until it is added."""
        sizes = (self._loop or self.loop).runner.programs.sizes
        return self.admission.request(prompt, params, sizes.length, name)

    def add(self, requests: Iterable[Request]) -> None:
        self._arrivals.extend([sample for request in requests for sample in request.samples])

    def abort(self, requests: Iterable[Request]) -> None:
        """Takes effect at the next step, so it is safe even from a finalizer that runs in the middle of one."""
        self._aborts.extend([s for request in requests for s in request.samples if not s.finish_reason])

    def step(self) -> list[Sample]:
        with self.lock:
            loop = self.loop
            try:
                self._take_arrivals_and_aborts(loop)
                updated = loop.step()
                self._live.difference_update([sample for sample in updated if sample.finish_reason])
                return updated
            except BaseException as error:
                self._fail("a step", error)
                raise

    def warm_up(self) -> None:
        with self.lock:
            try:
                self.loop.warm_up()
            except BaseException as error:
                self._fail("the warm-up", error)
                raise

    def update_weights(self, source: Source, names: set[Name]) -> None:
        """The shapes stay the same, so nothing compiles."""
        with self.lock:
            model = self.model.with_tensors(source, names)
            self.loop.use_weights(model)
            self.model, self.updated_tensors = model, self.updated_tensors | names

    def close(self) -> None:
        if forks.is_forked_child():  # the lock, the pool and the links to other hosts are the parent's
            return
        with self.lock:
            self._drop_loop(PallasiteError("this LLM was closed before the request finished"))
            self._closed = True
            self.hosts.close()

    def _take_arrivals_and_aborts(self, loop: Loop) -> None:
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]  # first, so that none precedes its arrival
        while self._arrivals:
            self._live.add(sample := self._arrivals.popleft())
            loop.scheduler.add(sample)
        aborted = self._live.intersection(aborts)
        loop.remove(aborted)
        self._live -= aborted
        for sample in aborted:
            sample.finish_reason = "abort"

    def _fail(self, work: str, error: BaseException) -> None:
        reason = f"{work} failed or was interrupted ({error!r})"
        placement.fail_together(self.hosts, reason, error)
        self._drop_loop(RuntimeError(f"{reason}; send the request again"))

    def _drop_loop(self, error: Exception) -> None:
        self._loop = None
        for sample in self._live:
            if not sample.finish_reason:
                sample.fail(error)
        self._live = set()

    def _find_draft(self, model: str, revision: str | None) -> Blueprint:
        draft = Blueprint.find(model, revision, dummy=self.options.load_format == "dummy")
        ours, theirs = self.admission.tokenizer, Tokenizer(draft.folder)
        every_id = range(max(len(ours), len(theirs)))
        if len(ours) != len(theirs) or ours.decode(every_id) != theirs.decode(every_id):
            raise OptionError(f"the draft model {model} has another vocabulary; choose one from the same family")
        return draft

    def _new_loop(self) -> Loop:
        options, model, draft, platform = self.options, self.model, self._draft_model, self.devices[0].platform
        tokens = options.step_tokens(platform)
        self._reclaim_memory()
        pages = min(self.hosts.gather(memory.pool_pages(model, draft, options, tokens, self.context_length)))
        samplable = min(len(self.admission.tokenizer), model.config.vocab_size)

        def runner(own: Model, name: str) -> Runner:
            length = geometry_of(own, tokens).longest(pages, min(self.context_length, own.config.context_length))
            return Runner(
                Programs(own, Sizes(pages, options.max_num_seqs, tokens, length), samplable), self.hosts, name
            )

        runners = [runner(model, "model"), *([runner(draft, "draft")] if draft else [])]
        self.hosts.gather(None)  # the leader returns only once every host has its pool
        if not self.hosts.leads:
            follow(self.hosts, runners)
            sys.exit(0)
        if (speculation := options.speculation) is None:
            return Loop(runners[0])
        drafter: Drafter = LookupDrafter()
        if draft:
            drafter = ModelDrafter(runners[1], DRAFT_OVERHEAD * draft.weight_bytes / model.weight_bytes)
        balance = CPU_BALANCE_ROWS if platform == "cpu" else ACCELERATOR_BALANCE_ROWS
        return Loop(runners[0], Speculator(drafter, speculation.most_tokens, tokens, balance))

    def _reclaim_memory(self) -> None:
        """When a notebook cell runs again, the old engine still lives while the new one loads, and fills the GPU."""
        others = [engine for engine in _engines if engine is not self]
        if others and self.devices[0].platform != "cpu":
            for engine in others:
                engine._give_up_idle_pool()
            del others, engine
            gc.collect()

    def _give_up_idle_pool(self) -> None:
        """Followers would keep theirs, and never help to build another."""
        if self.hosts.alone and self.options.kv_cache_memory_bytes is None and self.lock.acquire(blocking=False):
            if not self._live.difference(self._aborts) and not self._arrivals:
                self._drop_loop(PallasiteError("the request was aborted"))
            self.lock.release()
