"""The continuous-batching loop: plan a step, queue it on the devices, and take in the results of an earlier one."""

import time
from collections import deque
from collections.abc import Set
from typing import NamedTuple

from pallasite.model.loaded import Model
from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.execution.adapter_programs import AdapterPrograms
from pallasite.runtime.execution.model_runner import ModelRunner, Step
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.scheduling.pace import Arithmetic, Pace
from pallasite.runtime.scheduling.scheduler import Scheduler
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate, accept_tokens


class QueuedStep(NamedTuple):
    step: Step
    features: list[Feature]  # those that take part in it

    @property
    def is_for_nobody(self) -> bool:
        return all(chunk.sequence.finished for chunk in self.step.plan.chunks)


class Loop:
    """The host plans further steps while the devices run step N, unless a feature needs step N's tokens first."""

    def __init__(self, runner: ModelRunner, features: list[Feature]) -> None:
        programs = runner.programs
        num_stages = len(programs.model.stages)
        cache = CacheManager(programs.capacity.num_pages, programs.geometry)
        every_size = list(range(1, programs.capacity.max_step_tokens + 1))
        step_sizes = every_size if programs.model.ops.skips_padding else programs.token_buckets
        self.pace = Pace(Arithmetic.of(programs.model), step_sizes, time.perf_counter)
        num_adapter_slots = programs.max_adapters if isinstance(programs, AdapterPrograms) else 0
        self.scheduler = Scheduler(cache, programs.capacity.num_slots, num_stages, self.pace, num_adapter_slots)
        self.runner = runner
        self.features = features
        self.queued: deque[QueuedStep] = deque()
        self._last_step_time = 0.0

    def add(self, sequence: Sequence) -> None:
        """Steps that a lone sequence has queued ahead are taken back, so that the new one need not wait for them."""
        self.scheduler.add(sequence)
        while len(self.queued) > self.runner.steps_ahead and self.runner.withdraw(self.queued[-1].step):
            [chunk] = self.queued.pop().step.plan.chunks
            self.scheduler.unschedule(chunk)

    def step(self) -> list[SequenceUpdate]:
        """Keep the devices supplied with steps, and take in the oldest."""
        runner, queued = self.runner, self.queued
        updates = []
        if len(queued) <= runner.steps_ahead:
            updates = self._queue_step()
            # Updates mean that the host has had to wait, and their tokens should not wait for more planning.
            while queued and not updates and runner.may_queue_behind(queued[-1].step, len(queued)):
                updates = self._queue_step()
        if len(queued) > runner.steps_ahead:
            updates += self._collect_step(*queued.popleft())
        return updates

    def finish(self, sequences: Set[Sequence]) -> None:
        """Free their slots and pages. What queued steps still compute for them is dropped."""
        for sequence in sequences:
            sequence.finished = True
        self.scheduler.remove(sequences)
        for feature in self.features:
            feature.forget(sequences)
        while self.queued and self.queued[-1].is_for_nobody and self.runner.withdraw(self.queued[-1].step):
            self.queued.pop()

    def use_weights(self, model: Model) -> None:
        self.runner.worker.use_weights(model)
        self.scheduler.reset_cache()

    def warm_up(self) -> None:
        self.runner.warm_up()
        for feature in self.features:
            feature.warm_up()

    def _queue_step(self) -> list[SequenceUpdate]:
        """Returns the updates of the steps that it had to wait for."""
        updates = []

        wishes_to_wait = [feature.waits_before_planning(self.scheduler.running) for feature in self.features]
        drains_the_queue = any(wishes_to_wait)
        if drains_the_queue:
            updates += self._collect_all()
        for feature in self.features:
            feature.before_planning()
        # With nothing queued, no sequence gains by resting while the others fill the pipeline's stages.
        plan = self.scheduler.plan(pipelined=not drains_the_queue)
        features = [feature for feature in self.features if feature.takes_part_in(plan)]
        step = Step(plan, is_plain=not features)

        for feature in features:
            feature.before_forward(step)
        self.runner.forward(step)
        step.queued_at = time.perf_counter()

        if any(feature.waits_before_sampling(plan) for feature in features):
            updates += self._collect_all()
        for feature in features:
            feature.before_sampling(step)
        self.runner.sample(step)

        self.queued.append(QueuedStep(step, features))
        if any(feature.waits_after_sampling(plan) for feature in features) or self.runner.compiles_after(step):
            updates += self._collect_all()
        return updates

    def _collect_all(self) -> list[SequenceUpdate]:
        """Wait for the queued steps, and hand their tokens to their sequences."""
        updates = []
        while self.queued:
            updates += self._collect_step(*self.queued.popleft())
        return updates

    def _collect_step(self, step: Step, features: list[Feature]) -> list[SequenceUpdate]:
        sampled = self.runner.collect(step)
        self.pace.step_was_collected(step.plan, step.queued_at)
        self._last_step_time = max(self._last_step_time, step.ended_at)
        updates = []
        for chunk in step.plan.chunks:
            for promised in chunk.promised_scores or ():
                promised.deliver(sampled[chunk.logits_rows])
            if chunk.sequence.finished:
                continue
            update = accept_tokens(chunk, sampled[chunk.logits_rows], self._last_step_time)
            if chunk.draft_token_ids:
                self.scheduler.rewind(chunk.sequence)
            for feature in features:
                update = feature.amend(update, chunk, step)
            updates.append(update)
        if finished := {update.sequence for update in updates if update.finish_reason}:
            self.finish(finished)
        return updates
