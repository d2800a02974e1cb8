"""More adapters than slots, on a pretend device that checks what each slot holds."""

import random
from types import SimpleNamespace

import pytest

from pallasite import SamplingParams
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.scheduling.scheduler import Scheduler
from pallasite.runtime.scheduling.sequence import Sequence


class Device:
    def __init__(self, num_adapter_slots, num_pages=64):
        cache = CacheManager(num_pages, CacheGeometry(4, (None,), 32))
        self.scheduler = Scheduler(cache, num_slots=8, num_adapter_slots=num_adapter_slots)
        self.digest_by_slot = {}
        self.num_loads = 0

    def add(self, digest, new_tokens=6):
        sequence = Sequence(
            token_ids=[1, 2, 3],
            num_prompt_tokens=3,
            params=SamplingParams(),
            max_length=3 + new_tokens,
            next_logits_position=2,
            adapter=digest and SimpleNamespace(digest=digest),
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Returns the sequences that ran."""
        plan = self.scheduler.plan()
        self.digest_by_slot |= {slot: adapter.digest for slot, adapter in plan.adapter_loads}
        self.num_loads += len(plan.adapter_loads)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            assert self.digest_by_slot.get(sequence.adapter_slot) == (sequence.adapter and sequence.adapter.digest)
            sequence.token_ids += [0] * len(chunk.logits_positions)
            if len(sequence.token_ids) == sequence.max_length:
                self.scheduler.remove({sequence})
        return [chunk.sequence for chunk in plan.chunks]


def test_a_sequence_that_waits_for_a_slot_lets_others_pass():
    device = Device(num_adapter_slots=1)
    first, waiting, plain, same = map(device.add, ["a", "b", None, "a"])
    assert [device.step() for _ in range(7)] == [[first, plain, same]] * 6 + [[waiting]]
    assert device.num_loads == 2


def test_a_busy_adapter_cannot_keep_its_slot_for_ever():
    device = Device(num_adapter_slots=1)
    device.add("busy")
    waiting = device.add("rare")
    for _ in range(6):
        assert waiting not in device.step()
        device.add("busy")
    assert waiting in device.step()


def test_the_adapter_that_was_used_least_recently_makes_room():
    device = Device(num_adapter_slots=2)
    for digest in "abac":
        device.add(digest, new_tokens=1)
        device.step()
    assert sorted(device.digest_by_slot.values()) == ["a", "c"] and device.num_loads == 3


@pytest.mark.parametrize("seed", range(20))
def test_all_finish_on_their_own_adapter_through_aborts_and_preemptions(seed):
    choose = random.Random(seed)
    device = Device(num_adapter_slots=choose.randint(1, 3), num_pages=choose.choice([6, 64]))
    scheduler, sequences = device.scheduler, []
    for _ in range(60):
        sequences += [device.add(choose.choice([None, *"abcde"]), choose.randint(1, 15))]
        if choose.random() < 0.2:
            aborted = choose.choice([*scheduler.waiting, *scheduler.running])
            scheduler.remove({aborted})
            sequences.remove(aborted)
        device.step()
    while scheduler.waiting or scheduler.running:
        assert device.step()
    assert all(len(sequence.token_ids) == sequence.max_length for sequence in sequences)
    assert len(device.digest_by_slot) <= 3 < device.num_loads
