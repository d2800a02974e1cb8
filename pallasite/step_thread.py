"""The thread that steps an engine on behalf of event loops. It sleeps while there is nothing to do."""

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
from pallasite.runtime.engine import Engine
from pallasite.runtime.execution import forks
from pallasite.runtime.outputs import CompletionOutput
from pallasite.runtime.request import Reader, Request, Sample
from pallasite.runtime.sampling_params import SamplingParams

logger = logging.getLogger("pallasite")

Piece = tuple[int, CompletionOutput]  # with its sample's place among all those that were submitted together


class Unavailable(PallasiteError):
    """The engine is closed, or broken for good."""


class Observer(Protocol):
    """Called on the step thread, between steps."""

    def advanced(self, request: Request, sample: Sample) -> None: ...

    def ended(self, request: Request, failed: bool) -> None: ...


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    pool_share: float = 0.0
    taken: int = 0  # sequences that the thread has ever taken from its inbox


class Ticket:
    """Requests that were submitted together, and end together if one fails."""

    def __init__(self, requests: list[Request], streamed: bool) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self.places = {sample: place for place, sample in enumerate(s for each in requests for s in each.samples)}
        self.readers = {request: Reader(request) for request in requests if streamed}
        self.unfinished = len(self.places)
        # Only the event loop touches these.
        self.unread: list[Piece] = []
        self.error: Exception | None = None
        self.ended, self.changed = False, asyncio.Event()

    def receive(self, pieces: list[Piece], ended: bool, error: Exception | None) -> None:
        self.unread += pieces
        self.ended, self.error = ended, error
        self.changed.set()


class StepThread:
    """Only this thread touches running requests. It never waits for a reader, and wakes each event loop once a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.load = engine, Load()
        self.observers: list[Observer] = []
        self.recovering = False
        self.fault: str | None = None  # why no request can run any more
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # safe even in a finalizer
        self._submitted, self._taken, self._submitting = 0, 0, threading.RLock()
        self._owners: dict[Sample, tuple[Ticket, Request]] = {}
        self._mail: defaultdict[asyncio.AbstractEventLoop, list[Callable[[], None]]] = defaultdict(list)
        self._aborted = self._stopping = False
        self._thread = threading.Thread(target=self._run, name="pallasite-steps", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """Sequences that were submitted and do not run yet."""
        load = self.load
        return load.waiting + self._submitted - load.taken

    async def run(self, requests: list[Request], streamed: bool) -> AsyncGenerator[list[Piece], None]:
        """Run requests to their end, and if `streamed`, yield all that is new each time. Closing it aborts them."""
        ticket = Ticket(requests, streamed)
        self._post(partial(self._admit, ticket), len(ticket.places))
        try:
            while ticket.unread or not ticket.ended:
                await ticket.changed.wait()
                ticket.changed.clear()
                pieces, ticket.unread = ticket.unread, []
                if pieces:
                    yield pieces
        finally:
            if not ticket.ended:
                self._inbox.put(partial(self._end, ticket))
        if ticket.error:
            raise ticket.error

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
        with self._submitting:
            self.fault = reason
            self._inbox.put(self._stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, job: Callable[[], object], sequences: int = 0) -> None:
        forks.refuse_forked_child()  # before the lock, which a thread of the parent may have held
        with self._submitting:  # so that nothing is posted after the thread's last job
            self.raise_if_unavailable()
            self._submitted += sequences
            self._inbox.put(job)

    def _run(self) -> None:
        while not self._stopping:
            if not self._owners and not self._aborted:
                self._inbox.get()()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if self._owners or self._aborted:
                self._step_or_recover()
            self._send_mail()
        self.engine.close()

    def _step_or_recover(self) -> None:
        try:
            self._step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            logger.exception("A step failed. Its requests get an error, and the engine starts over.")
            self.recovering = True
            self._end_all(RuntimeError(f"a step failed ({type(error).__name__}); send the request again"))
            self._send_mail()
            self._warm_up()
            self.recovering = False

    def _step(self) -> None:
        self._aborted = False
        touched: defaultdict[Ticket, dict[Request, None]] = defaultdict(dict)
        errors: dict[Ticket, Exception] = {}
        for sample in filter(self._owners.__contains__, self.engine.step()):
            ticket, request = self._owners[sample]
            touched[ticket][request] = None
            ticket.unfinished -= bool(sample.finish_reason)
            if sample.error:
                errors[ticket] = sample.error
            for observer in self.observers:
                observer.advanced(request, sample)
        for ticket, requests in touched.items():
            if ticket.readers and ticket not in errors:
                pieces = [
                    (ticket.places[request.samples[piece.index]], piece)
                    for request in requests
                    for piece in ticket.readers[request].read()
                ]
                self._mail[ticket.loop].append(partial(ticket.receive, pieces, False, None))
            if ticket in errors or not ticket.unfinished:
                self._end(ticket, errors.get(ticket))
        self._measure()

    def _warm_up(self) -> None:
        """Compile every bucket, and see that a request can really run."""
        if self.fault:
            return
        try:
            self.engine.warm_up()
            if not self._owners:  # else their own steps will show it
                probe = self.engine.request({"prompt_token_ids": [0]}, SamplingParams(max_tokens=0, seed=0))
                self.engine.add([probe])
                while not probe.finished:
                    self.engine.step()
            self._measure()
        except BaseException as error:
            logger.exception("The engine cannot run.")
            self.fault = f"the engine cannot run ({type(error).__name__}; the log has the cause); restart it"
            self._end_all(Unavailable(self.fault))

    def _measure(self) -> None:
        scheduler = self.engine.loop.scheduler
        pool = scheduler.paging.pool
        self.load = Load(len(scheduler.running), len(scheduler.waiting), 1 - pool.available / pool.size, self._taken)

    def _admit(self, ticket: Ticket) -> None:
        self._taken += len(ticket.places)
        self._owners |= {sample: (ticket, request) for request in ticket.requests for sample in request.samples}
        if self.fault:
            self._end(ticket, Unavailable(self.fault))
        else:
            self.engine.add(ticket.requests)

    def _end(self, ticket: Ticket, error: Exception | None = None) -> None:
        if not [owner for sample in ticket.places if (owner := self._owners.pop(sample, None))]:
            return  # it ended while its cancellation was on the way
        if ticket.unfinished:
            self.engine.abort(ticket.requests)
            self._aborted = not self.fault  # its pages come back only at the next step
        for observer in self.observers:
            for request in ticket.requests:
                observer.ended(request, failed=error is not None)
        self._mail[ticket.loop].append(partial(ticket.receive, [], True, error))

    def _end_all(self, error: Exception) -> None:
        for ticket in {ticket for ticket, _ in self._owners.values()}:
            self._end(ticket, error)
        self.load, self._aborted = Load(taken=self._taken), False

    def _stop(self) -> None:
        self._stopping = True
        self._end_all(Unavailable(self.fault))

    def _send_mail(self) -> None:
        while self._mail:
            loop, letters = self._mail.popitem()
            try:
                loop.call_soon_threadsafe(_deliver, letters)
            except RuntimeError:  # the loop has closed, so nobody is left to read
                for ticket in {ticket for ticket, _ in self._owners.values() if ticket.loop is loop}:
                    self._end(ticket)


def _deliver(letters: list[Callable[[], None]]) -> None:
    for letter in letters:
        letter()
