"""Turning the loop's updates into text and results, and posting them to whoever waits for each request."""

import time
from collections import deque
from collections.abc import KeysView, Set
from typing import NamedTuple

from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.outputs import CompletionOutput
from pallasite.runtime.requests.request import Request
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate


class CompletionUpdate(NamedTuple):
    """A completion has gained tokens, or has finished."""

    request: Request
    completion: Completion  # another thread's step may change it until it has finished
    time: float
    num_new_tokens: int
    finished: bool
    piece: CompletionOutput | None = None  # what is new, if the request is streamed and has not failed
    error: Exception | None = None


class Subscription(NamedTuple):
    request: Request
    completion: Completion
    inbox: deque[CompletionUpdate]
    streamed: bool


class OutputProcessor:
    def __init__(self) -> None:
        self._subscriptions: dict[Sequence, Subscription] = {}

    @property
    def unfinished(self) -> KeysView[Sequence]:
        return self._subscriptions.keys()

    def add(self, subscription: Subscription) -> None:
        sequence = subscription.completion.sequence
        sequence.is_streamed = subscription.streamed
        self._subscriptions[sequence] = subscription

    def process(self, updates: list[SequenceUpdate]) -> set[Sequence]:
        """Returns the sequences that a stop string has ended, which the loop still runs."""
        finished = set()
        for update in updates:
            if subscription := self._subscriptions.get(update.sequence):
                num_new_tokens = subscription.completion.apply(update)
                if num_new_tokens or subscription.completion.finish_reason:
                    _post(subscription, update.time, num_new_tokens)
                if subscription.completion.finish_reason:
                    del self._subscriptions[update.sequence]
                    finished.add(update.sequence)
        return {sequence for sequence in finished if not sequence.finished}

    def abort(self, sequences: Set[Sequence]) -> None:
        for sequence in sequences:
            self._subscriptions.pop(sequence).completion.finish_reason = "abort"

    def fail_all(self, error: Exception) -> None:
        while self._subscriptions:
            _, subscription = self._subscriptions.popitem()
            subscription.completion.fail(error)
            _post(subscription, time.perf_counter(), num_new_tokens=0)


def _post(subscription: Subscription, time: float, num_new_tokens: int) -> None:
    request, completion, inbox, streamed = subscription
    finished = completion.finish_reason is not None
    piece = completion.next_piece() if streamed and not completion.error else None
    inbox.append(CompletionUpdate(request, completion, time, num_new_tokens, finished, piece, completion.error))
