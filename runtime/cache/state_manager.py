"""The slots of a sequence's recurrent state: its own, snapshots for others to resume from, and states to go back to.

A state cannot be cut back to an earlier token, as pages can. But a step may store the state after any token in any
slot, so every state that may be wanted later is stored as it goes by, and none is ever copied.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from pallasite.model.ops.state_types import NO_SLOT
from pallasite.runtime.cache.page_pool import PagePool
from pallasite.runtime.cache.paged_sequence import HeldStates, PagedSequence, Snapshot

MIN_STATE_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
SLOTS_A_SPARE = 4  # one in so many is no running sequence's own, so that there is always room for snapshots
TEMPLATE_TAIL = 8  # tokens at a prompt's end that a chat template may write otherwise once the turn is history
REPLY_SNAPSHOTS = 2  # the last may lie in a stop string, which the next turn leaves out


class ChunkStates(NamedTuple):
    start_slot: int  # NO_SLOT at the start of a text
    slot_by_length: dict[int, int]  # where the state after so many tokens of the sequence is stored


def max_running_sequences(num_slots: int) -> int:
    return num_slots - max(num_slots // SLOTS_A_SPARE, 1)


class StateManager:
    """A snapshot lies at the end of a page, and is kept like a cached page: until its slot is needed."""

    def __init__(self, num_slots: int, page_size: int) -> None:
        self.pool = PagePool(num_slots)
        self._page_size = page_size
        self._max_running = max_running_sequences(num_slots)
        self._num_spare = num_slots - self._max_running
        self._num_running = 0
        self._milestones: OrderedDict[Hashable, None] = OrderedDict()  # those that nobody has used, the oldest first
        # The sequences of a step run in any order, so none may write a slot that another reads or writes.
        self._written_in_step: set[int] = set()
        self._held_for_step: list[int] = []

    @property
    def usage(self) -> float:
        """The share of the sequences that may run at once that do."""
        return self._num_running / self._max_running

    @property
    def has_room(self) -> bool:
        return self._num_running < self._max_running and self.pool.num_free >= MIN_STATE_SLOTS

    @property
    def num_slots_for_drafts(self) -> int:
        """Drafts leave the spare slots alone, or they would hold up admission and push out every snapshot."""
        return max(self.pool.num_free - max(self._num_spare, MIN_STATE_SLOTS), 0)

    def has_snapshot(self, sequence: PagedSequence, length: int) -> bool:
        """Whether the sequence could go on from so many tokens, in the step that is being planned."""
        slot = self.pool.find(self._key(sequence, length))
        return not length or (slot is not None and slot not in self._written_in_step)

    def is_taking_snapshot(self, sequence: PagedSequence, max_length: int) -> bool:
        """Whether the last snapshot of the sequence's text is one that the step being planned will store."""
        if not self._written_in_step:
            return False
        lengths = reversed(range(self._page_size, max_length + 1, self._page_size))
        slots = (self.pool.find(self._key(sequence, length)) for length in lengths)
        return next((slot for slot in slots if slot is not None), None) in self._written_in_step

    def start(self, sequence: PagedSequence, branch_length: int) -> None:
        """From the snapshot at its computed tokens. Up to `branch_length`, its text is known to be another's too."""
        slot_by_length = {}
        key = self._key(sequence, sequence.num_computed_tokens)
        if sequence.num_computed_tokens and (snapshot := self.pool.find(key)) is not None:
            self.pool.share(snapshot)
            self._milestones.pop(key, None)
            slot_by_length[sequence.num_computed_tokens] = snapshot
        sequence.states = HeldStates(self.pool.allocate(), slot_by_length, len(sequence.token_ids), branch_length)
        self._num_running += 1

    def advance(self, sequence: PagedSequence, positions: range, may_rewind: bool) -> ChunkStates:
        """Choose slots for a chunk. With `may_rewind`, the state after each token that may be taken back is kept."""
        held = _states_of(sequence)
        self._cache_snapshots(sequence, positions.start)
        start_slot = held.slot_by_length[positions.start] if positions.start else NO_SLOT
        first_needed = min(len(sequence.token_ids), positions.stop) if may_rewind else positions.stop
        self._drop_states_before(held, first_needed)

        page_ends = range(positions.start // self._page_size + 1, positions.stop // self._page_size + 1)
        snapshots = {length for pages in page_ends if self._wants_snapshot(sequence, length := pages * self._page_size)}
        needed = range(max(first_needed, positions.start + 1), positions.stop + 1)
        stored: dict[int, int] = {}
        for length in sorted({*snapshots, *needed}, reverse=True):  # the last state first, since it must have a slot
            own_is_unused = held.own_slot not in held.slot_by_length.values()
            if (length in snapshots and self.pool.num_free) or (not own_is_unused and self.num_slots_for_drafts):
                slot = self.pool.allocate()
            elif length == positions.stop or (length in needed and own_is_unused):
                slot = self._overwrite_own_slot(held)
            else:
                continue
            stored[length] = held.slot_by_length[length] = slot
        self._written_in_step.update(stored.values())

        self._cache_snapshots(sequence, positions.stop)
        self._drop_states_before(held, first_needed)
        return ChunkStates(start_slot, stored)

    def end_step(self) -> None:
        """The plan is complete. The device runs steps in order, so the next may use these slots."""
        for slot in self._held_for_step:
            self.pool.release(slot)
        self._held_for_step.clear()
        self._written_in_step.clear()

    def truncate(self, sequence: PagedSequence) -> bool:
        """Go back to the sequence's computed tokens. Returns False if there was no slot to keep that state in."""
        held = _states_of(sequence)
        for length in [length for length in held.slot_by_length if length > sequence.num_computed_tokens]:
            self.pool.release(held.slot_by_length.pop(length))
        return sequence.num_computed_tokens in held.slot_by_length or not sequence.num_computed_tokens

    def free(self, sequence: PagedSequence) -> None:
        held = _states_of(sequence)
        length = sequence.num_computed_tokens
        self._cache_snapshots(sequence, length)
        is_worth_keeping = sequence.shares_partial_page or length % self._page_size == 0
        if is_worth_keeping and length <= len(sequence.token_ids) and length in held.slot_by_length:
            self.pool.cache(held.slot_by_length[length], self._key(sequence, length))
        for slot in [*held.slot_by_length.values(), held.own_slot]:
            self.pool.release(slot)
        sequence.states = None
        self._num_running -= 1

    def _wants_snapshot(self, sequence: PagedSequence, length: int) -> bool:
        """`length` is the end of a page."""
        if length <= len(sequence.token_ids) and self.pool.find(self._key(sequence, length)) is not None:
            return False
        if self._is_likely_resumed(_states_of(sequence), length):
            return True
        return self._is_milestone(length) and self.pool.num_free > self._num_spare

    def _is_likely_resumed(self, held: HeldStates, length: int) -> bool:
        """Texts part at a known branch, at the prompt's end (other samples, the next turn), or at the reply's."""
        return length == held.branch_length or length + self._page_size > held.prefill_length - TEMPLATE_TAIL

    def _is_milestone(self, length: int) -> bool:
        """After 1, 2, 4, ... pages, so that the first prompt to share a beginning skips about half of it or more."""
        return (length // self._page_size).bit_count() == 1

    def _cache_snapshots(self, sequence: PagedSequence, num_computed_tokens: int) -> None:
        """A state gets its key once the host knows all its tokens."""
        held = _states_of(sequence)
        for length, slot in sorted(held.slot_by_length.items()):
            if length % self._page_size or slot == held.own_slot:
                continue
            if length > min(num_computed_tokens, len(sequence.token_ids)):
                return
            key = self._key(sequence, length)
            if self.pool.find(key) is None:
                self.pool.cache(slot, key)
                self._forget_older_snapshot(held, length, key)

    def _forget_older_snapshot(self, held: HeldStates, length: int, key: Hashable) -> None:
        """So that neither a long reply nor milestones push out the snapshots that conversations go on from."""
        self._milestones.pop(key, None)
        if length > held.prefill_length:
            held.reply_snapshots.append(Snapshot(length, key))
            if len(held.reply_snapshots) > REPLY_SNAPSHOTS:
                older = held.reply_snapshots.pop(0)
                if self._is_milestone(older.length):
                    self._milestones[older.key] = None
                else:
                    self.pool.forget(older.key)
        elif not self._is_likely_resumed(held, length):
            self._milestones[key] = None
        if len(self._milestones) > self._num_spare:
            oldest, _ = self._milestones.popitem(last=False)
            self.pool.forget(oldest)

    def _overwrite_own_slot(self, held: HeldStates) -> int:
        for length in [length for length, slot in held.slot_by_length.items() if slot == held.own_slot]:
            self.pool.release(held.slot_by_length.pop(length))
        self.pool.share(held.own_slot)
        return held.own_slot

    def _drop_states_before(self, held: HeldStates, first_needed: int) -> None:
        for length in sorted(length for length in held.slot_by_length if length < first_needed):
            self._held_for_step.append(held.slot_by_length.pop(length))

    def _key(self, sequence: PagedSequence, length: int) -> Hashable:
        return sequence.partial_page_key(0, length, self._page_size)


def _states_of(sequence: PagedSequence) -> HeldStates:
    assert sequence.states is not None, "only a running sequence has states"
    return sequence.states
