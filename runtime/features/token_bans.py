"""`allowed_token_ids` and `bad_words` in the loop: masks like a grammar's, which the sampler applies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import UInt32

from pallasite.model.errors import RequestError
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.sampling.penalties import MASK_WORD_BITS
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Attachment
from pallasite.runtime.scheduling.updates import SequenceUpdate
from pallasite.runtime.text.tokenizer import Tokenizer

NO_TOKEN_LEFT = "no token is allowed here; allow more in allowed_token_ids, bad_words or structured_outputs"

Mask = UInt32[np.ndarray, "words"]


class TokenBans:
    """One request's. As in vLLM, a bad word's last token is banned where the output ends with its other tokens."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._always = np.zeros(-(-vocab_size // MASK_WORD_BITS), np.uint32)
        ids = np.arange(vocab_size) if params.allowed_token_ids is None else np.array([*params.allowed_token_ids])
        np.bitwise_or.at(self._always, ids // MASK_WORD_BITS, (1 << ids % MASK_WORD_BITS).astype(np.uint32))
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in _spellings(params.bad_words or (), tokenizer):
            if last < vocab_size:
                self._banned_after[tuple(beginning)].append(last)
        _ban(self._always, self._banned_after.pop((), []))
        self._lengths = sorted(set(map(len, self._banned_after)))

    @property
    def depends_on_output(self) -> bool:
        return bool(self._lengths)

    def apply(self, mask: Mask, output_ids: list[int]) -> None:
        mask &= self._always
        for length in self._lengths:
            _ban(mask, self._banned_after.get(tuple(output_ids[-length:]), []))


BANS: Attachment[TokenBans] = Attachment()


class TokenBanMasks(Feature):
    """It narrows the masks that grammars have built, so it comes after them."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def takes_part_in(self, plan: StepPlan) -> bool:
        return any(BANS.of(chunk.sequence) for chunk in plan.chunks)

    def waits_before_sampling(self, plan: StepPlan) -> bool:
        """The ban on a word of several tokens depends on the very last token, so that must have reached the host."""
        awaiting = (chunk.sequence for chunk in plan.chunks if chunk.positions.stop > len(chunk.sequence.token_ids))
        return any(bans and bans.depends_on_output for bans in map(BANS.of, awaiting))

    def before_sampling(self, step: Step) -> None:
        if step.masks is None:
            step.masks = self._programs.open_masks(step.plan.num_logits)
        for chunk in step.plan.chunks:
            sequence = chunk.sequence
            if bans := BANS.of(sequence):
                output_ids = sequence.token_ids[sequence.num_prompt_tokens :]
                for num_drafts, row in enumerate(_sampled_rows(chunk)):
                    bans.apply(step.masks[row], output_ids + chunk.draft_token_ids[:num_drafts])

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        """Where a mask allows nothing, the sampler still returns some token."""
        if BANS.of(update.sequence) and step.masks is not None:
            for token, row in zip(update.new_tokens, _sampled_rows(chunk), strict=False):
                if not step.masks[row, token.id // MASK_WORD_BITS] >> token.id % MASK_WORD_BITS & 1:
                    return update.failed(RequestError(NO_TOKEN_LEFT))
        return update


def _sampled_rows(chunk: Chunk) -> list[int]:
    """The other rows of its logits only score the prompt."""
    rows = enumerate(chunk.logits_positions, chunk.first_logits_row)
    return [row for row, position in rows if position + 1 >= chunk.sequence.num_prompt_tokens]


def _spellings(words: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each word's tokens, at the start of a text and after a space."""
    for word in words:
        for text in (word.lstrip(), " " + word.lstrip()) if word.strip() else (word,):
            if ids := tokenizer.encode(text, add_special_tokens=False):
                yield ids


def _ban(mask: Mask, token_ids: list[int]) -> None:
    for token in token_ids:
        mask[token // MASK_WORD_BITS] &= ~np.uint32(1 << token % MASK_WORD_BITS)
