"""Random histories of arrivals, aborts and shortages, played on a pretend device that checks every page and state."""

import random
from collections import Counter
from dataclasses import replace
from itertools import zip_longest

import pytest

from pallasite import SamplingParams
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.scheduling.scheduler import Scheduler
from pallasite.runtime.scheduling.sequence import Sequence

PARAMS = SamplingParams()


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def sequence_of(prompt, new_tokens, scored=False):
    return Sequence(
        token_ids=list(prompt),
        num_prompt_tokens=len(prompt),
        params=PARAMS,
        max_length=len(prompt) + new_tokens,
        next_logits_position=0 if scored else len(prompt) - 1,
    )


class Simulation:
    """Runs ahead of its results, as the engine does. A cache entry records the whole text that made it."""

    copies = 0

    def __init__(self, pages, geometry, slots, stages=1):
        self.geometry, self.stages, self.scheduler = (
            geometry,
            stages,
            Scheduler(CacheManager(pages, geometry), slots, stages),
        )
        self.memory, self.history, self.live, self.results, self.seen = {}, {}, set(), [], {}
        self.states = {}

    def add(self, sequence):
        self.live.add(sequence)
        self.seen[sequence] = []
        self.scheduler.add(sequence)

    def remove(self, sequences):
        self.live -= sequences
        self.scheduler.remove(sequences)

    def step(self, guesser=None):
        if guesser:
            self.settle()
            for s in self.scheduler.running:
                room = (s.max_length - s.num_tokens - 1) * (s.num_computed_tokens == s.num_tokens - 1)
                s.draft_token_ids = guesser.choices(range(3), k=min(room, guesser.randint(0, 4)))
        plan = self.scheduler.plan(pipelined=not guesser)
        self.results.append(self.run(plan))
        self.settle(leave=0 if any(chunk.draft_token_ids for chunk in plan.chunks) else max(self.stages - 1, 1))
        self.check_books()
        return plan

    def settle(self, leave=0):
        while len(self.results) > leave:
            self.land([result for result in self.results.pop(0) if result[0].sequence in self.live])

    def land(self, results):
        for chunk, tokens in results:
            sequence, outputs, drafts = chunk.sequence, chunk.logits_positions, chunk.draft_token_ids
            for position, token, draft in zip_longest(outputs, tokens, drafts):
                self.seen[sequence].append(position)
                sequence.token_ids += [token] * (position + 1 == len(sequence.token_ids))
                if drafts and token != draft:
                    self.scheduler.rewind(sequence)
                    break
        self.remove({c.sequence for c, _ in results if len(c.sequence.token_ids) == c.sequence.max_length})

    def run(self, plan):
        size, results = self.geometry.page_size, []
        assert sum(len(chunk.positions) for chunk in plan.chunks) <= self.geometry.max_step_tokens
        self.history |= {sequence.slot: list(sequence.token_ids) for sequence in plan.admitted}
        for source, target in plan.page_copies:
            self.memory |= {(target, at): self.memory.get((source, at)) for at in range(size)}
        self.copies += len(plan.page_copies)
        for chunk in plan.chunks:
            sequence, positions, drafts = chunk.sequence, chunk.positions, chunk.draft_token_ids
            known = sequence.token_ids[positions.start : positions.stop] + drafts
            assert self.stages == 1 or len(known) == len(positions)  # a first stage never sees a sampled token
            self.history[sequence.slot][positions.start : positions.start + len(known)] = known
            for group, table in enumerate(sequence.page_tables):
                for at in positions:
                    self.memory[table[at // size], at % size] = group, self.history[sequence.slot][: at + 1]
        if self.geometry.num_state_slots:
            self.run_states(plan)
        for chunk in plan.chunks:
            sequence, positions, outputs = chunk.sequence, chunk.positions, chunk.logits_positions
            tokens = self.history[sequence.slot]
            for group, (window, table) in enumerate(zip(self.geometry.windows, sequence.page_tables, strict=True)):
                for at in range(max(0, positions.start - window + 1) if window else 0, positions.stop):
                    assert self.memory[table[at // size], at % size] == (group, tokens[: at + 1])
            results.append((chunk, [next_token(tokens[: at + 1]) for at in outputs]))
            for at, token in zip(outputs, results[-1][1], strict=True):
                if at + 1 >= len(sequence.token_ids):
                    tokens[at + 1 : at + 2] = [token]
        return results

    def run_states(self, plan):
        """The chunks of a step may run in any order, so no slot that one writes is any other's concern."""
        written = Counter(slot for chunk in plan.chunks for slot in chunk.states.slot_by_length.values())
        assert all(count == 1 and 0 <= slot < self.geometry.num_state_slots for slot, count in written.items())
        for chunk in plan.chunks:
            tokens, (start_slot, stored) = self.history[chunk.sequence.slot], chunk.states
            assert start_slot not in written or start_slot in stored.values()
            assert (self.states[start_slot] if start_slot >= 0 else []) == tokens[: chunk.positions.start]
            assert chunk.positions.stop in stored and all(length - 1 in chunk.positions for length in stored)
            self.states |= {slot: tokens[:length] for length, slot in stored.items()}

    def check_books(self):
        if states := self.scheduler.cache.states:
            held = [sequence.states for sequence in self.scheduler.running]
            slots = {slot for each in held for slot in (each.own_slot, *each.slot_by_length.values())}
            assert states.pool.num_free == states.pool.num_pages - len(slots) and all(map(states.pool.is_held, slots))
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        assert {*scheduler.running, *scheduler.waiting} == self.live
        assert len({sequence.slot for sequence in scheduler.running}) == len(scheduler.running)
        held = Counter(page for sequence in self.live for table in sequence.page_tables for page in table.values())
        assert pool.num_free == pool.num_pages - len(held) and all(map(pool.is_held, held))
        for sequence in scheduler.running:
            assert sum(map(len, sequence.page_tables)) <= self.geometry.peak_pages(sequence.max_length)


def play(seed, has_state=False):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (5,), (None, 3), (9, None, 9)])
    geometry = CacheGeometry(rng.choice([1, 2, 4]), windows, rng.choice([1, 3, 8, 40]))
    if has_state:
        geometry = replace(geometry, num_state_slots=rng.choice([2, 3, 5, 12, 60]))
    pages = geometry.peak_pages(24) + rng.choice([0, 0, 3, 30])
    stages = rng.choice([1, 1, 2, 4])
    simulation, prompts, aborted = Simulation(pages, geometry, rng.choice([1, 3, 16]), stages), {}, set()
    stems = [rng.choices(range(3), k=16) for _ in range(2)]
    for _ in range(25):
        if rng.random() < 0.5:
            prompt = rng.choice(stems)[: rng.randint(1, 14)] + rng.choices(range(3), k=rng.randint(0, 2))
            ended = [each.token_ids for each in prompts if each not in simulation.live and len(each.token_ids) <= 16]
            if has_state and ended and rng.random() < 0.4:  # it goes on from another's last token, as a beam does
                prompt = rng.choice(ended)
            simulation.add(sequence := sequence_of(prompt, rng.randint(1, 8), scored=rng.random() < 0.2))
            sequence.shares_partial_page = rng.random() < 0.5
            prompts[sequence] = prompt, sequence.next_logits_position
        if simulation.live and rng.random() < 0.08:
            aborted.add(victim := rng.choice([sequence for sequence in prompts if sequence in simulation.live]))
            simulation.remove({victim})
        if rng.random() < 0.03:
            simulation.scheduler.reset_cache()
            simulation.memory.clear()
            simulation.states.clear()
        simulation.step(guesser=rng if rng.random() < 0.3 else None)
    while simulation.live:
        # One that waited a step for a snapshot may run behind younger ones.
        in_order = [*simulation.scheduler.running, *simulation.scheduler.waiting] if has_state else prompts
        oldest = next(sequence for sequence in in_order if sequence in simulation.live)
        for _ in range((24 + 2) * stages):  # no starvation: the oldest gains a token in every round
            simulation.step()
        assert oldest not in simulation.live
    assert simulation.scheduler.cache.pool.num_free == pages
    for sequence in prompts.keys() - aborted:
        tokens, first_output = prompts[sequence]
        while len(tokens) < sequence.max_length:
            tokens = [*tokens, next_token(tokens)]
        assert sequence.token_ids == tokens
        assert simulation.seen[sequence] == list(range(first_output, len(tokens) - 1))
    return prompts, simulation.copies


@pytest.mark.parametrize("has_state", [False, True])
def test_random_histories_leak_nothing_starve_nobody_and_read_only_their_own_text(has_state):
    histories = [play(seed, has_state) for seed in range(1000)]
    sequences = [sequence for prompts, _ in histories for sequence in prompts]
    assert sum(copies for _, copies in histories) > 10
    assert sum(sequence.num_preemptions for sequence in sequences) > 100
    assert sum(bool(sequence.num_cached_tokens) for sequence in sequences) > 1000


def test_a_long_prompt_is_chunked_behind_the_decodes():
    simulation = Simulation(100, CacheGeometry(4, (None,), 8), 4)
    simulation.add(sequence_of([0], 10))
    simulation.add(sequence_of([1] * 20, 1))
    assert [[len(chunk.positions) for chunk in simulation.step().chunks] for _ in range(3)] == [[1, 7], [1, 7], [1, 6]]


def test_a_windowed_group_holds_a_window_and_a_chunk_however_long_the_text():
    simulation = Simulation(1000, CacheGeometry(4, (16, None), 8), 1)
    simulation.add(sequence := sequence_of([0, 1] * 100, 100))
    most = [0, 0]
    while simulation.live:
        most = [max(pair) for pair in zip(most, map(len, sequence.page_tables or [[], []]), strict=True)]
        simulation.step()
    assert most == [(16 + 8) // 4, 300 // 4]


def with_states(num_state_slots=40, num_pages=1000, max_step_tokens=512):
    return Simulation(num_pages, CacheGeometry(4, (None,), max_step_tokens, num_state_slots), 16)


def text_of(length, seed=0):
    return random.Random(seed).choices(range(3), k=length)


def run_together(simulation, *prompts, new_tokens=3):
    """The sequences, and how many tokens were computed for them all."""
    sequences = [sequence_of(prompt, new_tokens) for prompt in prompts]
    for sequence in sequences:
        simulation.add(sequence)
    num_computed = 0
    while simulation.live:
        num_computed += simulation.step().num_tokens
    return sequences, num_computed


def test_a_next_turn_resumes_from_the_end_of_the_reply_or_of_the_prompt():
    simulation = with_states(num_state_slots=20)
    [first], _ = run_together(simulation, text_of(50), new_tokens=200)
    [verbatim], _ = run_together(simulation, first.token_ids + text_of(9))
    assert verbatim.num_cached_tokens == 248
    [cut_by_a_stop_string], _ = run_together(simulation, [*first.token_ids[:247], 7])
    assert cut_by_a_stop_string.num_cached_tokens == 244
    [retemplated], _ = run_together(simulation, first.token_ids[:45] + [7] * 30)
    assert retemplated.num_cached_tokens == 44


def test_samples_of_one_prompt_compute_it_once_and_hold_up_no_other():
    simulation = with_states()
    prompts = [text_of(101)] * 4 + [text_of(30, seed=1)]
    for prompt in prompts:
        simulation.add(sequence_of(prompt, 3))
    steps = [[len(chunk.positions) for chunk in simulation.step().chunks] for _ in range(2)]
    assert steps == [[101, 30], [1, 1, 1, 1, 1]]


def test_prompts_with_a_shared_beginning_resume_from_a_milestone_and_then_from_where_they_part():
    prompts = [text_of(100) + [ending] * 40 for ending in range(3, 7)]
    sequences, _ = run_together(with_states(), *prompts)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 64, 100, 100]


def test_admission_waits_for_a_state_slot():
    simulation = with_states(num_state_slots=4)
    for seed in range(5):
        simulation.add(sequence_of(text_of(2, seed), 2))
    simulation.step()
    assert (len(simulation.scheduler.running), len(simulation.scheduler.waiting)) == (3, 2)


def test_a_preempted_sequence_resumes_from_a_snapshot():
    sequences, num_computed = run_together(with_states(num_pages=53), text_of(100), text_of(100, 1), new_tokens=8)
    assert sequences[1].num_preemptions == 1
    assert num_computed <= 2 * 108 + 12


def test_wrong_drafts_are_taken_back_without_computing_anything_again():
    simulation, guesser = with_states(), random.Random(0)
    simulation.add(sequence := sequence_of(text_of(10), 60))
    simulation.step()
    num_drafts = 0
    while simulation.live:
        for chunk in simulation.step(guesser).chunks:
            assert len(chunk.positions) == 1 + len(chunk.draft_token_ids)
            num_drafts += len(chunk.draft_token_ids)
    assert num_drafts > 40 and not sequence.num_preemptions


def test_drafts_leave_state_slots_for_a_new_sequence():
    simulation = with_states(num_state_slots=6)
    simulation.add(drafting := sequence_of(text_of(1), 20))
    simulation.step()
    simulation.settle()
    drafting.draft_token_ids = [0] * 8
    simulation.add(sequence_of(text_of(1, seed=1), 2))
    assert [len(chunk.draft_token_ids) for chunk in simulation.scheduler.plan().chunks] == [3, 0]
