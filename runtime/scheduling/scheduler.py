"""Deciding what each step computes.

There is one rule: each sequence, oldest first, gets as many of the tokens that it still needs as the step's budget
allows. Prefill, chunked prefill, decoding, checking drafts and resuming after a preemption are all that rule.
"""

from collections import deque
from collections.abc import Set

from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.cache.scores import ScoreCache
from pallasite.runtime.scheduling.adapter_slots import AdapterSlots
from pallasite.runtime.scheduling.pace import Budget, Pace
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Sequence


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        num_slots: int,
        num_stages: int = 1,
        pace: Pace | None = None,
        num_adapter_slots: int = 0,
    ) -> None:
        self.cache = cache
        self._scores = ScoreCache(cache.geometry.page_size)
        self._pace = pace
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self._free_slots = list(reversed(range(num_slots)))
        self._num_stages = num_stages
        self._adapters = AdapterSlots(num_adapter_slots)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._adapters.arrive(sequence)

    def remove(self, sequences: Set[Sequence]) -> None:
        """The device runs steps in order, so pages and slots may be reused while a queued step still has them."""
        running = [sequence for sequence in sequences if sequence.slot is not None]
        for sequence in running:
            self._stop_running(sequence)
        for sequence in sequences:
            self._adapters.forget(sequence)
        if len(running) < len(sequences):
            self.waiting = deque(sequence for sequence in self.waiting if sequence not in sequences)

    def plan(self, pipelined: bool = True) -> StepPlan:
        """The next step. The tokens of earlier steps need not have reached the host yet."""
        plan = StepPlan()
        is_watched = any(sequence.is_streamed and sequence.is_decoding for sequence in self.running)
        budget = Budget(plan, self.cache.geometry.max_step_tokens, self._pace if is_watched else None)
        num_running = len(self.running)
        takes_turns = pipelined and self._num_stages > 1
        for sequence in self._next_in_pipeline() if takes_turns else self.running:
            was_preempted = sequence.slot is None
            if budget.num_tokens and sequence.num_tokens < sequence.max_length and not was_preempted:
                self._schedule(sequence, plan, budget)
        has_preempted = len(self.running) < num_running
        if self.waiting and not has_preempted:
            self._admit_waiting(plan, budget)
        if self.cache.states:
            self.cache.states.end_step()
        return plan

    def rewind(self, sequence: Sequence, num_valid_tokens: int | None = None) -> None:
        """After wrong drafts, go on from the sequence's last token, or from an earlier one that differs."""
        sequence.next_logits_position = len(sequence.token_ids) - 1
        self.cache.truncate(sequence, sequence.next_logits_position)
        if num_valid_tokens is not None:
            self.cache.truncate(sequence, num_valid_tokens)
        if self.cache.states and sequence.states and not self.cache.states.truncate(sequence):
            self._preempt(sequence)  # it resumes from a snapshot

    def unschedule(self, chunk: Chunk) -> None:
        """The newest chunk of a decoding sequence will not run after all."""
        chunk.sequence.next_logits_position = chunk.positions.start
        self.cache.truncate(chunk.sequence, chunk.positions.start)

    def reset_cache(self) -> None:
        """After the weights change, no page is right: running sequences compute their tokens again."""
        while self.running:
            self._preempt_youngest()
        self.cache.reset()
        self._scores = ScoreCache(self.cache.geometry.page_size)

    def _admit_waiting(self, plan: StepPlan, budget: Budget) -> None:
        """In order, except for those that wait for a slot for their adapter, or for a snapshot that this step takes."""
        states = self.cache.states
        postponed: list[Sequence] = []
        num_claimed_slots = 0  # a sequence that waits only for a snapshot keeps its claim to one
        while self.waiting and budget.num_tokens:
            if len(self._free_slots) == num_claimed_slots:
                break
            head = self.waiting[0]
            if self._adapters.must_wait(head):
                postponed.append(self.waiting.popleft())
                continue
            self._lend_scores(head)
            if states and states.is_taking_snapshot(head, min(head.next_logits_position, len(head.token_ids))):
                postponed.append(self.waiting.popleft())
                num_claimed_slots += 1
            elif admitted := self._admit_next(plan):
                self._schedule(admitted, plan, budget)
            else:
                break
        self.waiting.extendleft(reversed(postponed))

    def _lend_scores(self, sequence: Sequence) -> None:
        """Before a prompt first runs: where its scores are cached, no logits are wanted, so cached pages can serve."""
        if sequence.scores_prompt and sequence.num_cached_tokens is None:
            num_top = sequence.params.prompt_logprobs or 0
            sequence.cached_scores = self._scores.find(sequence, sequence.num_prompt_tokens, num_top)
            sequence.next_logits_position = len(sequence.cached_scores) * self.cache.geometry.page_size

    def _admit_next(self, plan: StepPlan) -> Sequence | None:
        """Give the head of the queue a slot and its cached prefix, if all its tokens would fit in the pool."""
        sequence = self.waiting[0]
        if sequence.awaits_token:  # it was preempted, and its new slot must be told that token
            return None
        copies = self.cache.start(sequence, sequence.num_tokens, max_cached_tokens=sequence.next_logits_position)
        if copies is None:
            return None
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        sequence.slot = self._free_slots.pop()
        self._adapters.take(sequence, plan)
        self.running.append(self.waiting.popleft())
        plan.admitted.append(sequence)
        plan.page_copies += copies
        return sequence

    def _schedule(self, sequence: Sequence, plan: StepPlan, budget: Budget) -> None:
        """Add the sequence's next chunk to the plan, preempting the youngest sequences until it fits."""
        allowance = budget.allowance(sequence)
        drafts = sequence.draft_token_ids
        sequence.draft_token_ids = []
        states = self.cache.states
        if states:
            drafts = drafts[: states.num_slots_for_drafts]  # each needs a state slot, in case it is the last right one
        num_tokens = sequence.num_tokens
        start = sequence.num_computed_tokens
        end = min(num_tokens + len(drafts), start + allowance)
        while not self.cache.grow(sequence, end - start):
            if self._preempt_youngest() is sequence:
                return
        scheduled_drafts = drafts[: max(end - num_tokens, 0)]
        logits_positions = range(sequence.next_logits_position, end)
        plan.add_chunk(sequence, range(start, end), logits_positions, scheduled_drafts)
        if sequence.scores_prompt:
            num_top = sequence.params.prompt_logprobs or 0
            promised = self._scores.promise(sequence, sequence.num_prompt_tokens, num_top, logits_positions)
            plan.chunks[-1].promised_scores = promised
        if states:
            may_rewind = sequence.may_rewind or bool(scheduled_drafts)
            plan.chunks[-1].states = states.advance(sequence, range(start, end), may_rewind)
        sequence.next_logits_position = max(sequence.next_logits_position, end)

    def _next_in_pipeline(self) -> list[Sequence]:
        """The first stage learns a token only through the host, so decoding sequences take turns: a share a stage."""
        ready = [sequence for sequence in self.running if not sequence.awaits_token]
        decoding = [sequence for sequence in ready if sequence.num_computed_tokens + 1 == sequence.num_tokens]
        share = -(-len(self.running) // self._num_stages)
        resting = set(decoding[share:])
        return [sequence for sequence in ready if sequence not in resting]

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running[-1]
        self._preempt(youngest)
        return youngest

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.num_preemptions += 1
        self.waiting.appendleft(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.cache.free(sequence)
        self._adapters.release(sequence)
        self._free_slots.append(sequence.slot)
        self.running.remove(sequence)
        sequence.slot = None
        sequence.draft_token_ids = []
