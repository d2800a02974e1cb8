"""The thread that drives an engine on behalf of event loops. It sleeps while there is nothing to do."""

import asyncio
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

from pallasite.model.errors import PallasiteError
from pallasite.runtime.collector import collecting_rarely
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.driver import Driver
from pallasite.runtime.engine import Engine, EngineStats
from pallasite.runtime.execution import forks
from pallasite.runtime.requests.output_processor import CompletionUpdate
from pallasite.runtime.requests.outputs import CompletionOutput
from pallasite.runtime.requests.request import Request

logger = logging.getLogger("pallasite")


class Unavailable(PallasiteError):
    """The engine is closed, or broken for good."""


class Observer(Protocol):
    """Called on the step thread, between steps."""

    def advanced(self, update: CompletionUpdate) -> None: ...

    def ended(self, request: Request, failed: bool) -> None: ...


class Piece(NamedTuple):
    choice: int  # its sequence's place among all those that were submitted together
    output: CompletionOutput


class Load(NamedTuple):
    """One value, so that other threads never see its parts from different moments."""

    stats: EngineStats
    num_added: int  # sequences that the thread had ever given the engine by then


class Submission:
    """Requests that were submitted together, and end together if one fails."""

    def __init__(self, requests: list[Request], streamed: bool) -> None:
        self.requests = requests
        self.streamed = streamed
        self.event_loop = asyncio.get_running_loop()
        completions = [completion for request in requests for completion in request.completions]
        self.choices = {completion: place for place, completion in enumerate(completions)}
        self.num_unfinished = len(completions)
        # Only the event loop touches these.
        self.unread: list[Piece] = []
        self.error: Exception | None = None
        self.ended = False
        self.changed = asyncio.Event()

    def receive(self, piece: Piece) -> None:
        self.unread.append(piece)
        self.changed.set()

    def end(self, error: Exception | None) -> None:
        self.ended = True
        self.error = error
        self.changed.set()


class StepThread:
    """Only this thread touches running requests. It never waits for a reader, and wakes each event loop once a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.load = Load(EngineStats(), num_added=0)
        self.observers: list[Observer] = []
        self.recovering = False
        self.fault: str | None = None  # why no request can run any more
        self._driver = Driver(engine)
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # safe even in a finalizer
        self._posting = threading.RLock()
        self._num_submitted = 0
        self._num_added = 0
        self._submission_of: dict[Request, Submission] = {}
        self._callbacks: defaultdict[asyncio.AbstractEventLoop, list[Callable[[], None]]] = defaultdict(list)
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="pallasite-steps", daemon=True)
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        """Sequences that were submitted and do not run yet."""
        load = self.load
        return load.stats.num_waiting + self._num_submitted - load.num_added

    async def run(self, requests: list[Request], streamed: bool) -> AsyncGenerator[list[Piece], None]:
        """Run requests to their end, and if `streamed`, yield all that is new each time. Closing it aborts them."""
        submission = Submission(requests, streamed)
        self._post(partial(self._add, submission), len(submission.choices))
        try:
            while submission.unread or not submission.ended:
                await submission.changed.wait()
                submission.changed.clear()
                pieces, submission.unread = submission.unread, []
                if pieces:
                    yield pieces
        finally:
            if not submission.ended:
                self._jobs.put(partial(self._end, submission))
        if submission.error:
            raise submission.error

    async def finish(self, requests: list[Request]) -> None:
        async for _ in self.run(requests, streamed=False):
            pass

    def warm_up(self) -> Future[None]:
        """Requests that are submitted later wait for it. If it fails, `fault` says why."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a caller who stops waiting cannot cancel it

        def job() -> None:
            self._warm_up()
            done.set_result(None)

        self._post(job)
        return done

    def raise_if_unavailable(self) -> None:
        forks.refuse_forked_child()
        if self.fault:
            raise Unavailable(self.fault)

    def stop(self, reason: str, wait: bool = True) -> None:
        """Fail what still runs, and close the engine."""
        if forks.is_forked_child():  # the thread runs only in the parent
            return
        with self._posting:
            self.fault = reason
            self._jobs.put(self._stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, job: Callable[[], object], num_sequences: int = 0) -> None:
        forks.refuse_forked_child()  # before the lock, which a thread of the parent may have held
        with self._posting:  # so that nothing is posted after the thread's last job
            self.raise_if_unavailable()
            self._num_submitted += num_sequences
            self._jobs.put(job)

    def _run(self) -> None:
        with collecting_rarely(self.engine.options.max_num_seqs):
            while not self._stopping:
                if not self._should_step():
                    self._jobs.get()()
                for _ in range(self._jobs.qsize()):
                    self._jobs.get()()
                if self._should_step():
                    self._step_or_recover()
                self._wake_event_loops()
        self.engine.close()

    def _should_step(self) -> bool:
        return self._driver.has_work and not self.fault

    def _step_or_recover(self) -> None:
        try:
            self._step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            logger.exception("A step failed. Its requests get an error, and the engine starts over.")
            self.recovering = True
            self._end_all(RuntimeError(f"a step failed ({type(error).__name__}); send the request again"))
            self._wake_event_loops()
            self._warm_up()
            self.recovering = False

    def _step(self) -> None:
        for update in self._driver.step():
            if submission := self._submission_of.get(update.request):  # else another of its sequences has just failed
                self._pass_on(update, submission)
        self._measure_load()

    def _pass_on(self, update: CompletionUpdate, submission: Submission) -> None:
        for observer in self.observers:
            observer.advanced(update)
        if update.piece:
            piece = Piece(submission.choices[update.completion], update.piece)
            self._callbacks[submission.event_loop].append(partial(submission.receive, piece))
        submission.num_unfinished -= update.finished
        if update.error or not submission.num_unfinished:
            self._end(submission, update.error)

    def _warm_up(self) -> None:
        """Compile every bucket, and see that a request can really run."""
        if self.fault:
            return
        try:
            self.engine.warm_up()
            if not self._submission_of:  # else their own steps will show it
                self._run_trial_request()
            self._measure_load()
        except BaseException as error:
            logger.exception("The engine cannot run.")
            self.fault = f"the engine cannot run ({type(error).__name__}; the log has the cause); restart it"
            self._end_all(Unavailable(self.fault))

    def _run_trial_request(self) -> None:
        """Only a failing step counts. A token that makes the model overflow fails its own request alone."""
        with Driver(self.engine) as driver:
            driver.add([self.engine.make_request({"prompt_token_ids": [0]}, SamplingParams(max_tokens=0, seed=0))])
            while driver.has_work:
                driver.step()

    def _measure_load(self) -> None:
        self.load = Load(self.engine.stats, self._num_added)

    def _add(self, submission: Submission) -> None:
        self._num_added += len(submission.choices)
        self._submission_of |= dict.fromkeys(submission.requests, submission)
        if self.fault:
            self._end(submission, Unavailable(self.fault))
        else:
            self._driver.add(submission.requests, submission.streamed)

    def _end(self, submission: Submission, error: Exception | None = None) -> None:
        if submission.requests[0] not in self._submission_of:
            return  # it ended while its cancellation was on the way
        self._driver.abort(submission.requests)
        for request in submission.requests:
            del self._submission_of[request]
            for observer in self.observers:
                observer.ended(request, failed=error is not None)
        self._callbacks[submission.event_loop].append(partial(submission.end, error))

    def _end_all(self, error: Exception) -> None:
        for submission in set(self._submission_of.values()):
            self._end(submission, error)
        self.load = Load(EngineStats(), self._num_added)

    def _stop(self) -> None:
        self._stopping = True
        self._end_all(Unavailable(self.fault))

    def _wake_event_loops(self) -> None:
        while self._callbacks:
            event_loop, callbacks = self._callbacks.popitem()
            try:
                event_loop.call_soon_threadsafe(_call_each, callbacks)
            except RuntimeError:  # the event loop has closed, so nobody is left to read
                for submission in {each for each in self._submission_of.values() if each.event_loop is event_loop}:
                    self._end(submission)


def _call_each(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
