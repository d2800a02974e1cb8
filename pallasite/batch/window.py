"""Keeping an engine full from a stream of entries, of which only a bounded window is in memory."""

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, NamedTuple

from pallasite.batch.entries import Entry
from pallasite.batch.instructions import Instructions, Work
from pallasite.batch.records import Record
from pallasite.runtime.request import Sample

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine

SAMPLES_A_SLOT = 2  # one runs and one waits, so that a slot is filled again in the very next step
MAX_BYTES = 2**28
BYTES_A_SAMPLE = 2048
BYTES_A_TOKEN = 48  # a Python int, and its places in two lists


class JobProgress(NamedTuple):
    records: list[Record]
    unfinished_tokens: int = 0  # generated for records that are still to come


class _Admitted:
    """An entry's share of the window. Samples that have finished free their places, but not their memory."""

    def __init__(self, entry: Entry, work: Work) -> None:
        self.work = work
        self.unfinished: list[Sample] = [sample for request in work.requests for sample in request.samples]
        self.size = entry.size + sum(BYTES_A_SAMPLE + BYTES_A_TOKEN * each.prompt_length for each in self.unfinished)
        self.generated = self._finished_tokens = 0

    def update(self) -> None:
        if ended := [sample for sample in self.unfinished if sample.finish_reason]:
            self.unfinished = [sample for sample in self.unfinished if not sample.finish_reason]
            self._finished_tokens += sum(sample.generated for sample in ended)
        self.generated = self._finished_tokens + sum(sample.generated for sample in self.unfinished)


def answer(
    engine: "Engine", instructions: Instructions, entries: Iterable[Entry]
) -> Generator[JobProgress, None, None]:
    """Yields after each step. Other threads may share the engine. Closing the generator aborts what is left."""
    waiting, window, tokens = iter(entries), list[_Admitted](), 0
    try:
        while True:
            places = sum(len(each.unfinished) for each in window)
            size = sum(each.size for each in window) + BYTES_A_TOKEN * tokens
            while places < SAMPLES_A_SLOT * engine.options.max_num_seqs and size < MAX_BYTES:
                if (entry := next(waiting, None)) is None:
                    break
                window.append(admitted := _Admitted(entry, instructions.work(engine, entry)))
                engine.add(admitted.work.requests)
                places, size = places + (len(admitted.unfinished) or 1), size + admitted.size  # a bad line counts too
            if not window:
                return
            with engine.lock:  # another thread's step must not change a sample while it is read
                engine.step()
                for each in window:
                    each.update()
            records = [each.work.record() for each in window if not each.unfinished]
            window = [each for each in window if each.unfinished]
            tokens = sum(each.generated for each in window)
            yield JobProgress(records, tokens)
    finally:
        engine.abort(request for each in window for request in each.work.requests)
