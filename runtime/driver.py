"""The driver, through which every front door runs its requests."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Self

from pallasite.runtime.collector import collecting_rarely
from pallasite.runtime.engine import Engine
from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.output_processor import CompletionUpdate, Subscription
from pallasite.runtime.requests.request import Request


class Driver:
    """Steps the engine on its caller's thread, and hands that caller the updates of its own requests.

        with Driver(engine) as driver:
            driver.add(requests)
            for updates in driver.steps():
                ...

    Each thread has a driver of its own. Whichever one steps, the step serves the requests of all.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: deque[CompletionUpdate] = deque()  # the engine's OutputProcessor posts here
        self._unfinished: set[Completion] = set()
        self._has_pending_aborts = False
        self._on_exit = ExitStack()

    @property
    def num_unfinished(self) -> int:
        """How many sequences of its requests still run or wait."""
        return len(self._unfinished)

    @property
    def has_work(self) -> bool:
        """An aborted sequence gives its pages back only in the next step."""
        return bool(self._unfinished) or self._has_pending_aborts

    def add(self, requests: Iterable[Request], streamed: bool = False) -> None:
        subscriptions = [
            Subscription(request, completion, self._inbox, streamed)
            for request in requests
            for completion in request.completions
        ]
        self._unfinished.update(each.completion for each in subscriptions)
        self._engine.submit(subscriptions)

    def abort(self, requests: Iterable[Request]) -> None:
        self._abort({each for request in requests for each in request.completions} & self._unfinished)

    def abort_all(self) -> None:
        self._abort(set(self._unfinished))

    def step(self) -> list[CompletionUpdate]:
        """The updates of one step. If other threads' steps have already left some, it returns those instead."""
        has_stepped = self._engine.step(self._inbox)
        if has_stepped:
            self._has_pending_aborts = False
        updates = []
        for _ in range(len(self._inbox)):
            update = self._inbox.popleft()
            if update.completion in self._unfinished:
                updates.append(update)
            if update.finished:
                self._unfinished.discard(update.completion)
        return updates

    def steps(self) -> Iterator[list[CompletionUpdate]]:
        """Steps until every request has finished, those added meanwhile too. Raises the error of one that fails."""
        while self._unfinished:
            updates = self.step()
            for update in updates:
                if update.error:
                    raise update.error
            yield updates

    def __enter__(self) -> Self:
        self._on_exit.enter_context(collecting_rarely(self._engine.options.max_num_seqs))
        self._on_exit.callback(self.abort_all)
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_exit.close()

    def _abort(self, completions: set[Completion]) -> None:
        self._unfinished -= completions
        self._has_pending_aborts |= bool(completions)
        self._engine.abort([completion.sequence for completion in completions])
