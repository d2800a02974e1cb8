"""Which adapter is in each of the devices' slots, and whose turn is next when there are more adapters than slots."""

from dataclasses import dataclass
from itertools import count

from pallasite.runtime.scheduling.plan import AdapterLoad, StepPlan
from pallasite.runtime.scheduling.sequence import Sequence


@dataclass
class _Resident:
    slot: int
    last_use: int
    num_users: int = 0  # the running sequences, which keep it in its slot


class AdapterSlots:
    """A sequence whose adapter finds no slot lets others go first, but never for ever.

    Once it is the first that waits for a slot, the adapter that has had one longest takes no new arrivals, so that
    slot comes free. Those that were in the queue already still run, or a batch of two adapters in turn would run
    one sequence at a time.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._residents: dict[str, _Resident] = {}  # by digest, in the order of their loading
        self._clock = count()
        self._arrivals: dict[Sequence, int] = {}  # of the unfinished sequences that have an adapter
        self._first_waiting: Sequence | None = None
        self._waiting_since = 0

    def arrive(self, sequence: Sequence) -> None:
        if sequence.adapter:
            self._arrivals[sequence] = next(self._clock)

    def forget(self, sequence: Sequence) -> None:
        self._arrivals.pop(sequence, None)
        if sequence is self._first_waiting:
            self._first_waiting = None

    def must_wait(self, sequence: Sequence) -> bool:
        """Asked of the queue's sequences in order."""
        if sequence.adapter is None:
            return False
        if sequence.adapter.digest in self._residents:
            return self._is_late_for_its_slot(sequence, sequence.adapter.digest)
        if len(self._residents) < self._num_slots or self._idle():
            return False
        if self._first_waiting is None:
            self._first_waiting, self._waiting_since = sequence, next(self._clock)
        return True

    def take(self, sequence: Sequence, plan: StepPlan) -> None:
        """The devices run steps in order, so a slot may be loaded anew while a queued step still reads it."""
        if sequence.adapter is None:
            return
        digest = sequence.adapter.digest
        if digest not in self._residents:
            slot = self._emptied_slot()
            self._residents[digest] = _Resident(slot, last_use=next(self._clock))
            plan.adapter_loads.append(AdapterLoad(slot, sequence.adapter))
        self._residents[digest].num_users += 1
        sequence.adapter_slot = self._residents[digest].slot
        if sequence is self._first_waiting:
            self._first_waiting = None

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter:
            resident = self._residents[sequence.adapter.digest]
            resident.num_users -= 1
            resident.last_use = next(self._clock)
            sequence.adapter_slot = None

    def _is_late_for_its_slot(self, sequence: Sequence, digest: str) -> bool:
        if self._first_waiting is None or sequence is self._first_waiting:
            return False
        is_in_closing_slot = digest == next(iter(self._residents))
        return is_in_closing_slot and self._arrivals[sequence] > self._waiting_since

    def _idle(self) -> list[str]:
        return [digest for digest, resident in self._residents.items() if not resident.num_users]

    def _emptied_slot(self) -> int:
        if len(self._residents) < self._num_slots:
            return len(self._residents)
        least_recent = min(self._idle(), key=lambda digest: self._residents[digest].last_use)
        return self._residents.pop(least_recent).slot
