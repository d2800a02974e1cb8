"""What the scheduler decides for one step."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pallasite.runtime.cache.manager import PageCopy
from pallasite.runtime.cache.scores import PromisedScores
from pallasite.runtime.cache.state_manager import ChunkStates
from pallasite.runtime.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from pallasite.model.adapters.fitted import FittedAdapter


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step."""

    sequence: Sequence
    positions: range  # of the tokens to compute
    logits_positions: range  # the last of those, whose logits are wanted
    draft_token_ids: list[int]  # the tokens at its last positions, if they are guesses
    first_token_row: int  # in the step's flat batch
    first_logits_row: int  # among the step's logits
    states: ChunkStates | None = None  # if the model has a recurrent state
    promised_scores: list[PromisedScores] | None = None  # to the prefix cache, if the sequence scores its prompt

    @property
    def token_rows(self) -> slice:
        return slice(self.first_token_row, self.first_token_row + len(self.positions))

    @property
    def logits_rows(self) -> slice:
        return slice(self.first_logits_row, self.first_logits_row + len(self.logits_positions))


class AdapterLoad(NamedTuple):
    slot: int
    adapter: "FittedAdapter"


@dataclass(slots=True)
class StepPlan:
    admitted: list[Sequence] = field(default_factory=list)  # those that have just been given a slot
    page_copies: list[PageCopy] = field(default_factory=list)  # to be made before anything is computed
    adapter_loads: list[AdapterLoad] = field(default_factory=list)  # also before anything is computed
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0
    num_logits: int = 0

    @property
    def only_decodes(self) -> bool:
        """Each sequence has one token, whose logits are wanted."""
        return self.num_tokens == self.num_logits == len(self.chunks)

    def add_chunk(self, sequence: Sequence, positions: range, logits_positions: range, drafts: list[int]) -> None:
        self.chunks.append(Chunk(sequence, positions, logits_positions, drafts, self.num_tokens, self.num_logits))
        self.num_tokens += len(positions)
        self.num_logits += len(logits_positions)
