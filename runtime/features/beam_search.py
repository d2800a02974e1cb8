"""Beam search, as rounds of one-token sequences that run in the ordinary batch.

A beam finds its parent's pages in the prefix cache: it shares the full ones, and copies only the last.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pallasite.model.errors import RequestError
from pallasite.runtime.config.sampling_params import MAX_LOGPROBS, BeamSearchParams, SamplingParams
from pallasite.runtime.driver import Driver
from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.outputs import BeamSearchOutput, BeamSearchSequence
from pallasite.runtime.requests.request import Request
from pallasite.runtime.scheduling.sequence import Sequence


class Beam(NamedTuple):
    token_ids: list[int]  # the prompt's too
    cum_logprob: float
    parent: Sequence


class Candidate(NamedTuple):
    """A beam with one more token."""

    cum_logprob: float
    beam: Beam
    token_id: int
    sequence: Sequence  # that ran the beam

    def as_beam(self) -> Beam:
        return Beam([*self.beam.token_ids, self.token_id], self.cum_logprob, parent=self.sequence)


class BeamSearch:
    """Scores and stops as transformers does with `early_stopping=False`."""

    def __init__(self, params: BeamSearchParams, make_request: Callable[[SamplingParams], Request]) -> None:
        self._params = params
        self.round = make_request(
            SamplingParams(
                max_tokens=params.max_tokens, ignore_eos=params.ignore_eos, temperature=0, repetition_penalty=1
            )
        )
        root = self.round.completions[0].sequence
        self._stop_token_ids = root.stop_token_ids
        # Each beam must offer `beam_width` tokens that go on, even if every end token ranks above them.
        num_candidates = params.beam_width + len(self._stop_token_ids)
        if num_candidates > MAX_LOGPROBS:
            widest = MAX_LOGPROBS - len(self._stop_token_ids)
            raise RequestError(
                f"beam_width is {params.beam_width}, but this model's end tokens allow only {widest}",
                param="beam_width",
            )
        self._round_params = replace(root.params, logprobs=num_candidates)
        self._finished: list[BeamSearchSequence] = []  # the best first
        self._start_round([Beam(root.token_ids, 0.0, parent=root)])

    def advance(self) -> bool:
        """Take the finished round's results, and make `round` the next. Returns False when the search is over."""
        width = self._params.beam_width
        length = self._num_generated(self._beams[0].token_ids) + 1
        going_on = []
        for place, candidate in enumerate(self._ranked_candidates()):
            has_stopped = candidate.token_id in self._stop_token_ids
            if not has_stopped and length < self._params.max_tokens:
                going_on.append(candidate)
            elif place < width:
                self._finish(candidate.as_beam(), "stop" if has_stopped else "length")
        beams = [candidate.as_beam() for candidate in going_on[:width]]
        if not beams or not self._may_beat_the_finished(beams[0]):
            return False
        self._start_round(beams)
        return True

    def output(self) -> BeamSearchOutput:
        return BeamSearchOutput(list(self._finished))

    def _start_round(self, beams: list[Beam]) -> None:
        completions = []
        for beam in beams:
            sequence = beam.parent.fork(self._round_params, beam.token_ids)
            sequence.max_length = len(beam.token_ids) + 1
            sequence.shares_partial_page = True
            completions.append(Completion(sequence, self.round.tokenizer))
        self._beams = beams
        self.round = replace(self.round, completions=completions)

    def _ranked_candidates(self) -> list[Candidate]:
        candidates = [
            Candidate(beam.cum_logprob + entry.logprob, beam, token_id, completion.sequence)
            for beam, completion in zip(self._beams, self.round.completions, strict=True)
            for token_id, entry in completion.logprobs[-1].items()
        ]
        return sorted(candidates, key=lambda candidate: -candidate.cum_logprob)

    def _finish(self, beam: Beam, finish_reason: str) -> None:
        text = self.round.tokenizer.decode(beam.token_ids, skip_special_tokens=True)
        self._finished.append(BeamSearchSequence(beam.token_ids, text, beam.cum_logprob, finish_reason))
        self._finished.sort(key=lambda finished: -self._score(finished.cum_logprob, finished.tokens))
        del self._finished[self._params.beam_width :]

    def _may_beat_the_finished(self, beam: Beam) -> bool:
        if len(self._finished) < self._params.beam_width:
            return True
        worst = self._finished[-1]
        return self._score(beam.cum_logprob, beam.token_ids) > self._score(worst.cum_logprob, worst.tokens)

    def _score(self, cum_logprob: float, token_ids: list[int]) -> float:
        return cum_logprob / self._num_generated(token_ids) ** self._params.length_penalty

    def _num_generated(self, token_ids: list[int]) -> int:
        return len(token_ids) - len(self.round.prompt_token_ids)


def run_searches(driver: Driver, searches: list[BeamSearch], max_at_once: int) -> None:
    """Only as many run at once as have slots, or their beams would push each other's pages out of the cache."""
    waiting = deque(searches)
    search_of: dict[Request, BeamSearch] = {}

    def start_round(search: BeamSearch) -> None:
        search_of[search.round] = search
        driver.add([search.round])

    while waiting and len(search_of) < max_at_once:
        start_round(waiting.popleft())
    for updates in driver.steps():
        for update in updates:
            if update.request.finished and (search := search_of.pop(update.request, None)):
                update.request.raise_if_failed()  # in another thread's step, whose update is still to come
                if search.advance():
                    start_round(search)
                elif waiting:
                    start_round(waiting.popleft())
