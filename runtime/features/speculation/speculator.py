"""Deciding how many tokens to guess for each sequence."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.features.grammars.masks import GRAMMAR
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate

FIRST_GUESS = 0.6  # of the chance that a draft token is accepted
DECAY_AT_A_CHECK = 0.85  # the share of the evidence about that chance that outlives a check of drafts
DECAY_AT_A_STEP = 0.99  # the same for every step, so that a sequence whose drafts failed is tried again in time
LEAST_SPEEDUP = 1.1


class Drafter(Protocol):
    cost: float  # of drafting one token, as a share of the model's step

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to the given number of tokens to follow each sequence."""

    def forget(self, sequences: Set[Sequence]) -> None: ...

    def warm_up(self) -> None: ...


@dataclass
class _Evidence:
    """How a sequence's recent draft tokens fared."""

    accepted: float = 0.0
    rejected: float = 0.0

    @property
    def chance(self) -> float:
        return (self.accepted + FIRST_GUESS) / (self.accepted + self.rejected + 1)

    def decay(self, share: float) -> None:
        self.accepted *= share
        self.rejected *= share


class Speculator(Feature):
    def __init__(self, drafter: Drafter, max_draft_tokens: int, max_step_tokens: int, balance_rows: int) -> None:
        """At `balance_rows` rows, a step's arithmetic takes as long as reading its weights."""
        self.drafter = drafter
        self._max_draft_tokens = max_draft_tokens
        self._max_step_tokens = max_step_tokens
        self._balance_rows = balance_rows
        self._evidence: dict[Sequence, _Evidence] = {}
        self._lengths: dict[Sequence, int] = {}  # of the drafts for the step that is being planned

    def waits_before_planning(self, running: list[Sequence]) -> bool:
        """A draft continues from the very last token, so that must have reached the host."""
        self._lengths = self.draft_lengths(running)
        return bool(self._lengths)

    def before_planning(self) -> None:
        lengths = {
            sequence: min(length, _room_for_drafts(sequence))
            for sequence, length in self._lengths.items()
            if not sequence.finished and _room_for_drafts(sequence) > 0
        }
        self._lengths = {}
        if not lengths:
            return
        for sequence, tokens in self.drafter.draft(lengths).items():
            grammar = GRAMMAR.of(sequence)
            sequence.draft_token_ids = grammar.allowed_prefix(tokens) if grammar else tokens
            if tokens and not sequence.draft_token_ids:
                self.observe(sequence, num_drafted=1, num_accepted=0)

    def takes_part_in(self, plan: StepPlan) -> bool:
        return any(chunk.draft_token_ids for chunk in plan.chunks)

    def waits_after_sampling(self, plan: StepPlan) -> bool:
        """Where each sequence goes on from depends on how many of its drafts were right."""
        return True

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        if update.num_draft_tokens:
            self.observe(update.sequence, update.num_draft_tokens, update.num_accepted_tokens)
        return update

    def forget(self, sequences: Set[Sequence]) -> None:
        self.drafter.forget(sequences)
        for sequence in sequences:
            self._evidence.pop(sequence, None)

    def warm_up(self) -> None:
        self.drafter.warm_up()

    def draft_lengths(self, running: list[Sequence]) -> dict[Sequence, int]:
        """For each decoding sequence, the length that promises the most tokens a second, unless that is none."""
        costs = self._cost_of_each_length(len(running))
        if all((1 + length) / cost < LEAST_SPEEDUP for length, cost in enumerate(costs)):
            return {}  # at this load not even perfect drafts would pay
        lengths = {}
        for sequence in running:
            evidence = self._evidence.setdefault(sequence, _Evidence())
            chance = evidence.chance
            evidence.decay(DECAY_AT_A_STEP)
            speedup, best = max((_expected_tokens(chance, length) / cost, length) for length, cost in enumerate(costs))
            is_decoding = sequence.num_computed_tokens >= sequence.num_tokens - 1
            if speedup >= LEAST_SPEEDUP and is_decoding and _room_for_drafts(sequence) > 0:
                lengths[sequence] = best
        return lengths

    def observe(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        evidence = self._evidence.setdefault(sequence, _Evidence())
        evidence.decay(DECAY_AT_A_CHECK)
        evidence.accepted += num_accepted
        evidence.rejected += num_accepted < num_drafted

    def _cost_of_each_length(self, num_sequences: int) -> list[float]:
        """The time of a step in which every sequence has a draft of 0, 1, 2, ... tokens, over that of a plain one."""
        longest = min(self._max_draft_tokens, self._max_step_tokens // max(num_sequences, 1) - 1)
        plain = self._step_time(num_sequences)
        return [
            self._step_time(num_sequences * (1 + length)) / plain + length * self.drafter.cost
            for length in range(longest + 1)
        ]

    def _step_time(self, num_rows: int) -> float:
        return math.hypot(1, num_rows / self._balance_rows)


def _expected_tokens(chance: float, draft_length: int) -> float:
    return (1 - chance ** (draft_length + 1)) / (1 - chance)


def _room_for_drafts(sequence: Sequence) -> int:
    """The step samples one token past the last draft."""
    return sequence.max_length - sequence.num_tokens - 1
