"""The engine: it holds a model, makes requests of prompts, and advances all that were submitted by a step at a time."""

import atexit
import contextlib
import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pallasite.model.adapters.fitted import FittedAdapter
from pallasite.model.checkpoints.loading import Progress
from pallasite.model.checkpoints.long_context import for_max_model_len
from pallasite.model.errors import OptionError, PallasiteError, RequestError
from pallasite.model.loaded import Model
from pallasite.model.weights import Name, Source
from pallasite.runtime import startup
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.execution import forks, memory, placement
from pallasite.runtime.execution.compilation_cache import persist_compilations
from pallasite.runtime.loop import Loop
from pallasite.runtime.requests.adapters import AdapterAdmission
from pallasite.runtime.requests.admission import Admission
from pallasite.runtime.requests.embedding import EmbeddingAdmission
from pallasite.runtime.requests.output_processor import CompletionUpdate, OutputProcessor, Subscription
from pallasite.runtime.requests.prompts import Prompt, PromptReader
from pallasite.runtime.requests.request import Request
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.text.replies.model_replies import ModelReplies
from pallasite.runtime.text.tokenizer import Tokenizer

CLOSED = "this LLM is closed; make a new one"
NO_HEAD = "this checkpoint has no head, so it predicts no tokens; ask it for embeddings, or choose another model"
EXIT_PATIENCE_SECONDS = 30  # for a step that another thread has begun

_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


class EngineStats(NamedTuple):
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # from 0 to 1


class Engine:
    """Any thread may call any method. Front doors make requests here, and run them with a `Driver`.

    With several hosts, only the leader gets an engine: the others follow it from within, and exit when it closes.
    """

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions, progress: Progress | None = None) -> None:
        forks.refuse_forked_child()
        self.name = os.fspath(model)
        self.options = options
        self.updated_tensors = set[Name]()  # those that are no longer the checkpoint's
        self._lock = threading.RLock()
        self._arrivals: deque[Subscription] = deque()
        self._aborts: deque[Sequence] = deque()
        self._outputs = OutputProcessor()
        self._models: startup.Models | None = None
        self._loop: Loop | None = None
        self._exiting_thread: int | None = None

        num_devices = options.tensor_parallel_size * options.pipeline_parallel_size // options.num_processes
        memory.claim_gpu_share(options.gpu_memory_utilization, num_devices)
        # JAX lets only the leader write the cache, and on GPUs the hosts tune each shared program together, so the
        # others would wait for a leader that had skipped its compilation.
        if options.num_processes == 1:
            persist_compilations()
        self._hosts = placement.meet_hosts(options)
        with self._failing_requests_on_error("the engine"):
            self._load(progress)
            self._current_loop()  # a pool that does not fit is refused now, and not at the first request
        _engines.add(self)

    @property
    def model(self) -> Model:
        return self._open_models().target

    @property
    def stats(self) -> EngineStats:
        scheduler = self._current_loop().scheduler
        return EngineStats(len(scheduler.running), len(scheduler.waiting), scheduler.cache.usage)

    def default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._admission.default_settings)

    def make_request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        name: str = "the prompt",
        *,
        stop_at_context: bool = False,
        adapter: FittedAdapter | None = None,
    ) -> Request:
        """Tokenize and check a prompt, which errors call by `name`. The request runs once a driver adds it.

        A `max_tokens` that passes the context is refused, unless the request may `stop_at_context`.
        An `adapter` is one that `adapters.fit` returned.
        """
        capacity = self._current_loop().runner.programs.capacity
        request = self._admission.make_request(prompt, params, capacity.max_length, name, stop_at_context)
        if not self.blueprint.has_head and (params.max_tokens != 0 or params.prompt_logprobs is not None):
            raise RequestError(NO_HEAD, param="model")
        return _with_adapter(request, adapter)

    def make_embedding_request(
        self, prompt: Prompt, params: PoolingParams, name: str = "the prompt", *, adapter: FittedAdapter | None = None
    ) -> Request:
        """It runs like any other request, and `embedding_output` is its result."""
        capacity = self._current_loop().runner.programs.capacity
        return _with_adapter(self._embeddings.make_request(prompt, params, capacity.max_length, name), adapter)

    def submit(self, subscriptions: Iterable[Subscription]) -> None:
        self._arrivals.extend(subscriptions)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """Takes effect at the next step, so it is safe even from a finalizer that runs in the middle of one."""
        self._aborts.extend(sequences)

    def step(self, inbox: deque[CompletionUpdate]) -> bool:
        """Advance every request, unless other threads' steps have left updates in `inbox`. Returns whether it did."""
        forks.refuse_forked_child()  # before the lock, which a thread of the parent may have held
        with self._lock:
            if self._exiting_thread and self._exiting_thread != threading.get_ident():
                raise SystemExit  # which ends a daemon thread quietly
            if inbox:
                return False
            loop = self._current_loop()
            try:  # costs a step less than a `with`
                self._take_arrivals_and_aborts(loop)
                updates = loop.step()
                if stopped_by_text := self._outputs.process(updates):
                    loop.finish(stopped_by_text)
            except BaseException as error:
                self._fail_requests("a step", error)
                raise
            return True

    def warm_up(self) -> None:
        with self._lock, self._failing_requests_on_error("the warm-up"):
            self._current_loop().warm_up()

    def whole_model(self, purpose: str) -> Model:
        if not self._hosts.alone:
            raise OptionError(f"{purpose} needs all the weights in one process; load the model on one host")
        return self.model

    def update_weights(self, source: Source, names: set[Name]) -> None:
        """The shapes stay the same, so nothing compiles."""
        with self._lock:
            model = self.model.with_tensors(source, names)
            self._current_loop().use_weights(model)
            self._models = self._open_models()._replace(target=model)
            self.updated_tensors = self.updated_tensors | names

    def close(self) -> None:
        if forks.is_forked_child():  # the lock, the pool and the links to other hosts are the parent's
            return
        with self._lock:
            self._drop_loop(PallasiteError("this LLM was closed before the request finished"))
            self._models = None
            self._hosts.close()

    def settle_before_exit(self) -> None:
        """Python would free JAX under a daemon thread's step or compilation, and the process would crash."""
        self._exiting_thread = threading.get_ident()
        if not self._lock.acquire(timeout=EXIT_PATIENCE_SECONDS):
            return
        try:
            if self._loop and self._hosts.alone:  # a program on several hosts may wait for one that has left
                self._loop.runner.worker.wait_until_idle()
        finally:
            self._lock.release()

    def _load(self, progress: Progress | None) -> None:
        """All that can be checked is checked before the weights are read."""
        options = self.options
        stages = placement.device_groups(options)
        self.devices = [device for stage in stages for device in stage.devices]
        self.blueprint = for_max_model_len(startup.find_model(self.name, options), options.max_model_len)
        config = self.blueprint.config
        placement.check_agreement(self._hosts, options, config)

        self.context_length = startup.context_length_of(config, options)
        self.max_step_tokens = options.step_tokens(self.devices[0].platform)
        self.tokenizer = Tokenizer(self.blueprint.tokenizer_folder, options.allow_control_tokens)
        self.num_known_ids = min(len(self.tokenizer), config.vocab_size)
        replies = ModelReplies(self.tokenizer, options.tool_call_parser, options.reasoning_parser)
        self.prompts = PromptReader(self.tokenizer, replies, config.vocab_size, self.context_length)
        self._admission = Admission(self.blueprint.folder, config, self.prompts, options)
        self._embeddings = EmbeddingAdmission(
            self.blueprint.snapshot.small_files, config, self.prompts, self._admission, options.runner == "pooling"
        )
        draft = startup.find_draft(options, self.tokenizer)

        self._reclaim_memory()
        self._models = startup.load_models(self.blueprint, draft, stages, options, progress)
        self.adapters = AdapterAdmission(self.blueprint, options, self.model.ops.factor_dtype(self.model.formats.dtype))

    def _open_models(self) -> startup.Models:
        if self._models is None:
            raise PallasiteError(CLOSED)
        return self._models

    def _current_loop(self) -> Loop:
        """It is built anew after an interrupted step, whose donated pool is lost, and after the pool was given up."""
        if loop := self._loop:  # without the lock, so that checking a request never waits for a step
            return loop
        with self._lock:
            if self._loop is None:
                self._reclaim_memory()
                limits = startup.Limits(self.context_length, self.max_step_tokens, self.num_known_ids)
                embeds = self._embeddings.refusal is None
                self._loop = startup.build_loop(self._open_models(), limits, self.options, self._hosts, embeds)
            return self._loop

    def _take_arrivals_and_aborts(self, loop: Loop) -> None:
        # Aborts are taken first, so that the arrival of each is surely among those taken next.
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]
        while self._arrivals:
            subscription = self._arrivals.popleft()
            self._outputs.add(subscription)
            loop.add(subscription.completion.sequence)
        if aborted := {sequence for sequence in aborts if sequence in self._outputs.unfinished}:
            loop.finish(aborted)
            self._outputs.abort(aborted)

    @contextlib.contextmanager
    def _failing_requests_on_error(self, work: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._fail_requests(work, error)
            raise

    def _fail_requests(self, work: str, error: BaseException) -> None:
        reason = f"{work} failed or was interrupted ({error!r})"
        placement.fail_together(self._hosts, reason, error)
        self._drop_loop(RuntimeError(f"{reason}; send the request again"))

    def _drop_loop(self, error: Exception) -> None:
        self._loop = None
        self._outputs.fail_all(error)

    def _reclaim_memory(self) -> None:
        """When a notebook cell runs again, the old engine still lives while the new one loads, and fills the GPU."""
        others = [engine for engine in _engines if engine is not self]
        if others and self.devices[0].platform != "cpu":
            while others:
                others.pop()._give_up_idle_pool()
            gc.collect()

    def _give_up_idle_pool(self) -> None:
        # Other hosts would keep their pools, and never help to build new ones.
        may_rebuild = self._hosts.alone and self.options.kv_cache_memory_bytes is None
        if may_rebuild and self._lock.acquire(blocking=False):
            if not self._arrivals and self._outputs.unfinished <= set(self._aborts):
                self._drop_loop(PallasiteError("the request was aborted"))
            self._lock.release()


@atexit.register
def _settle_engines() -> None:
    if not forks.is_forked_child():
        for engine in list(_engines):
            engine.settle_before_exit()


def _with_adapter(request: Request, adapter: FittedAdapter | None) -> Request:
    if adapter:
        for completion in request.completions:
            completion.sequence.adapter = adapter
            completion.sequence.cache_salt += adapter.cache_salt
    return request
