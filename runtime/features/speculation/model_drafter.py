"""Drafts from a small model."""

from collections.abc import Mapping, Set
from dataclasses import replace

from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.execution.model_runner import ModelRunner, Step
from pallasite.runtime.scheduling.scheduler import Scheduler
from pallasite.runtime.scheduling.sequence import Sequence


class ModelDrafter:
    """Runs a shadow of each sequence on the small model, with the same seed, so that the two draw the same noise."""

    def __init__(self, runner: ModelRunner, cost: float) -> None:
        capacity = runner.programs.capacity
        self.cost = cost
        self.scheduler = Scheduler(CacheManager(capacity.num_pages, runner.programs.geometry), capacity.num_slots)
        self._runner = runner
        self._shadows: dict[Sequence, Sequence] = {}
        self._guesses: dict[Sequence, list[int]] = {}  # what each shadow last sampled past its own tokens

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        max_length = self._runner.programs.capacity.max_length
        shadows = {
            sequence: self._caught_up_shadow(sequence, length)
            for sequence, length in lengths.items()
            if sequence.num_tokens + length <= max_length
        }
        for step in self._queue_steps():
            sampled = self._runner.collect(step)
            for chunk in step.plan.chunks:
                self._guesses[chunk.sequence] += [max(token.id, 0) for token in sampled[chunk.logits_rows]]
        drafts = {sequence: list(self._guesses[shadow]) for sequence, shadow in shadows.items()}
        for shadow in shadows.values():
            shadow.max_length = 0  # so the scheduler passes it over until it is asked for another draft
        without_room = {sequence for sequence, shadow in self._shadows.items() if shadow.slot is None}
        self.forget(without_room)
        return drafts

    def forget(self, sequences: Set[Sequence]) -> None:
        for sequence in sequences:
            if shadow := self._shadows.pop(sequence, None):
                self.scheduler.remove({shadow})
                del self._guesses[shadow]

    def warm_up(self) -> None:
        self._runner.warm_up()

    def _queue_steps(self) -> list[Step]:
        """Each step reads the token that the last one left on the device, so the host waits only once.

        It ends at a preemption, since a shadow that resumed would need tokens that the host has not seen.
        """
        steps = []
        started = set(self.scheduler.running)
        while started <= set(self.scheduler.running) and (plan := self.scheduler.plan()).chunks:
            started.update(plan.admitted)
            step = Step(plan, is_plain=True)
            self._runner.forward(step)
            self._runner.sample(step)
            steps.append(step)
        return steps

    def _caught_up_shadow(self, sequence: Sequence, draft_length: int) -> Sequence:
        """The shadow, with the sequence's tokens. It keeps the keys and values of the guesses that were right."""
        shadow = self._shadows.get(sequence)
        if shadow is None:
            params = replace(sequence.params, logprobs=None, prompt_logprobs=None, logits_processor=None)
            shadow = self._shadows[sequence] = sequence.fork(params, sequence.token_ids)
            shadow.may_rewind = True
            shadow.adapter = None  # it fits only the large model
            self.scheduler.add(shadow)
        else:
            new_tokens = sequence.token_ids[len(shadow.token_ids) :]
            num_valid_tokens = len(shadow.token_ids) + _num_not_contradicted(new_tokens, self._guesses[shadow])
            shadow.token_ids += new_tokens
            self.scheduler.rewind(shadow, num_valid_tokens)
        shadow.max_length = len(shadow.token_ids) + draft_length
        self._guesses[shadow] = []
        return shadow


def _num_not_contradicted(tokens: list[int], guesses: list[int]) -> int:
    wrong = (place for place, (token, guess) in enumerate(zip(tokens, guesses, strict=False)) if token != guess)
    return next(wrong, len(tokens))
