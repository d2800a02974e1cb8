"""Keeping an engine full from a stream of entries, of which only a bounded window is in memory."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from pallasite.batch.entries import Entry
from pallasite.batch.instructions import Instructions, Work
from pallasite.batch.records import Record
from pallasite.runtime.driver import Driver
from pallasite.runtime.engine import Engine
from pallasite.runtime.requests.request import Request

SEQUENCES_A_SLOT = 2  # one runs and one waits, so that a slot is filled again in the very next step
MAX_BYTES = 2**28
BYTES_A_SEQUENCE = 2048
BYTES_A_TOKEN = 48  # a Python int, and its places in lists


class JobProgress(NamedTuple):
    records: list[Record]
    unfinished_tokens: int = 0  # generated for records that are still to come


class _Admitted:
    """An entry's share of the window. Sequences that have finished free their places, but not their memory."""

    def __init__(self, entry: Entry, work: Work) -> None:
        self.work = work
        prompt_lengths = [len(request.prompt_token_ids) for request in work.requests for _ in request.completions]
        self.size = entry.size + sum(BYTES_A_SEQUENCE + BYTES_A_TOKEN * length for length in prompt_lengths)
        self.num_unfinished = len(prompt_lengths)
        self.num_generated = 0


def answer(engine: Engine, instructions: Instructions, entries: Iterable[Entry]) -> Generator[JobProgress, None, None]:
    """Yields after each step. Other threads may share the engine. Closing the generator aborts what is left."""
    waiting = iter(entries)
    window: list[_Admitted] = []
    owners: dict[Request, _Admitted] = {}
    max_places = SEQUENCES_A_SLOT * engine.options.max_num_seqs
    with Driver(engine) as driver:
        while True:
            places = driver.num_unfinished
            size = sum(each.size + BYTES_A_TOKEN * each.num_generated for each in window)
            while places < max_places and size < MAX_BYTES and (entry := next(waiting, None)) is not None:
                admitted = _Admitted(entry, instructions.work(engine, entry))
                window.append(admitted)
                owners |= dict.fromkeys(admitted.work.requests, admitted)
                driver.add(admitted.work.requests)
                places += admitted.num_unfinished or 1  # a bad line counts too
                size += admitted.size
            if not window:
                return

            for update in driver.step():
                owner = owners[update.request]
                owner.num_generated += update.num_new_tokens
                owner.num_unfinished -= update.finished
            finished = [each.work for each in window if not each.num_unfinished]
            window = [each for each in window if each.num_unfinished]
            for work in finished:
                for request in work.requests:
                    del owners[request]
            yield JobProgress([work.record() for work in finished], sum(each.num_generated for each in window))
