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

    def step(self) -> list[SequenceUpdate]:
        updates = []

        wishes_to_wait = [feature.waits_before_planning(self.scheduler.running) for feature in self.features]
        drains_the_queue = any(wishes_to_wait)
        if drains_the_queue:
            updates += self._collect()
        for feature in self.features:
            feature.before_planning()
        # With nothing queued, no sequence gains by resting while the others fill the pipeline's stages.
        plan = self.scheduler.plan(pipelined=not drains_the_queue)
        features = [feature for feature in self.features if feature.takes_part_in(plan)]
        step = Step(plan, is_plain=not features)

        for feature in features:
            feature.before_forward(step)
        self.runner.forward(step)
        self.pace.step_was_queued()

        if any(feature.waits_before_sampling(plan) for feature in features):
            updates += self._collect()
        for feature in features:
            feature.before_sampling(step)
        self.runner.sample(step)

        self.queued.append(QueuedStep(step, features))
        waits = any(feature.waits_after_sampling(plan) for feature in features)
        return updates + self._collect(leave_queued=0 if waits else self.runner.steps_ahead(step))

    def finish(self, sequences: Set[Sequence]) -> None:
        """Free their slots and pages. What queued steps still compute for them is dropped."""
        for sequence in sequences:
            sequence.finished = True
        self.scheduler.remove(sequences)
        for feature in self.features:
            feature.forget(sequences)
        while self.queued and self.runner.withdraw(self.queued[-1].step):
            self.queued.pop()
            self.pace.step_was_withdrawn()

    def use_weights(self, model: Model) -> None:
        self.runner.worker.use_weights(model)
        self.scheduler.reset_cache()

    def warm_up(self) -> None:
        self.runner.warm_up()
        for feature in self.features:
            feature.warm_up()

    def _collect(self, leave_queued: int = 0) -> list[SequenceUpdate]:
        """Wait for the oldest queued steps, and hand their tokens to their sequences."""
        updates = []
        while len(self.queued) > leave_queued:
            updates += self._collect_step(*self.queued.popleft())
        return updates

    def _collect_step(self, step: Step, features: list[Feature]) -> list[SequenceUpdate]:
        sampled = self.runner.collect(step)
        self.pace.step_was_collected(step.plan)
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
