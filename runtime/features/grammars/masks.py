"""Structured output in the loop: a mask of the tokens that each sequence's grammar allows."""

from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from pallasite.model.errors import RequestError
from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Attachment
from pallasite.runtime.scheduling.updates import SequenceUpdate


class Constraint(Protocol):
    """One sequence's place in a grammar, or in a thinking budget."""

    @property
    def error(self) -> RequestError | None: ...

    def advance(self, token: int) -> None: ...

    def allowed_prefix(self, tokens: list[int]) -> list[int]: ...

    def masks(self, drafts: list[int]) -> list[UInt32[np.ndarray, "words"]]: ...


GRAMMAR: Attachment[Constraint] = Attachment()


class GrammarMasks(Feature):
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def takes_part_in(self, plan: StepPlan) -> bool:
        return any(GRAMMAR.of(chunk.sequence) for chunk in plan.chunks)

    def waits_before_sampling(self, plan: StepPlan) -> bool:
        """A mask depends on the very last token, so that must have reached the host."""
        return any(
            GRAMMAR.of(chunk.sequence) and chunk.positions.stop > len(chunk.sequence.token_ids) for chunk in plan.chunks
        )

    def before_sampling(self, step: Step) -> None:
        step.masks = self._programs.open_masks(step.plan.num_logits)
        num_words = step.masks.shape[1]
        for chunk in step.plan.chunks:
            sequence, grammar = chunk.sequence, GRAMMAR.of(chunk.sequence)
            samples_a_token = chunk.positions.stop >= len(sequence.token_ids)
            if grammar and samples_a_token and not sequence.finished:
                masks = grammar.masks(chunk.draft_token_ids)
                for row, mask in enumerate(masks, chunk.logits_rows.stop - len(masks)):
                    step.masks[row] = np.pad(mask[:num_words], (0, max(num_words - len(mask), 0)))

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        grammar = GRAMMAR.of(update.sequence)
        if grammar is None or update.error:
            return update
        if error := grammar.error:  # it arose while this step's mask was built
            return update.failed(error)
        for token in update.new_tokens:
            grammar.advance(token.id)
        return update
