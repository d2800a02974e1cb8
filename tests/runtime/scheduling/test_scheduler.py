"""Random histories of arrivals, aborts and shortages, played on a pretend device that checks every page it reads."""

import random
from collections import Counter
from itertools import zip_longest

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

    def check_books(self):
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        assert {*scheduler.running, *scheduler.waiting} == self.live
        assert len({sequence.slot for sequence in scheduler.running}) == len(scheduler.running)
        held = Counter(page for sequence in self.live for table in sequence.page_tables for page in table.values())
        assert pool.num_free == pool.num_pages - len(held) and all(map(pool.is_held, held))
        for sequence in scheduler.running:
            assert sum(map(len, sequence.page_tables)) <= self.geometry.peak_pages(sequence.max_length)


def play(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (5,), (None, 3), (9, None, 9)])
    geometry = CacheGeometry(rng.choice([1, 2, 4]), windows, rng.choice([1, 3, 8, 40]))
    pages = geometry.peak_pages(24) + rng.choice([0, 0, 3, 30])
    stages = rng.choice([1, 1, 2, 4])
    simulation, prompts, aborted = Simulation(pages, geometry, rng.choice([1, 3, 16]), stages), {}, set()
    stems = [rng.choices(range(3), k=16) for _ in range(2)]
    for _ in range(25):
        if rng.random() < 0.5:
            prompt = rng.choice(stems)[: rng.randint(1, 14)] + rng.choices(range(3), k=rng.randint(0, 2))
            simulation.add(sequence := sequence_of(prompt, rng.randint(1, 8), scored=rng.random() < 0.2))
            sequence.shares_partial_page = rng.random() < 0.5
            prompts[sequence] = prompt, sequence.next_logits_position
        if simulation.live and rng.random() < 0.08:
            aborted.add(victim := rng.choice([sequence for sequence in prompts if sequence in simulation.live]))
            simulation.remove({victim})
        if rng.random() < 0.03:
            simulation.scheduler.reset_cache()
            simulation.memory.clear()
        simulation.step(guesser=rng if rng.random() < 0.3 else None)
    while simulation.live:
        oldest = next(sequence for sequence in prompts if sequence in simulation.live)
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


def test_random_histories_leak_nothing_starve_nobody_and_read_only_their_own_text():
    histories = [play(seed) for seed in range(1000)]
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
