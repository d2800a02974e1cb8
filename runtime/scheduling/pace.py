"""A step's budget. While a caller watches tokens arrive, it is one of time as well as of tokens.

Time is predicted from arithmetic, at the rate that recent steps ran.
"""

import bisect
import math
import statistics
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pallasite.model.layers.cache import FixedState
from pallasite.model.loaded import Model
from pallasite.runtime.scheduling.plan import StepPlan
from pallasite.runtime.scheduling.sequence import Sequence

STEP_SECONDS = 0.35  # so that a wait stays under half a second, though the machine's speed drifts
# A step with fewer tokens spends much of its time reading the weights, which a smaller chunk does not shorten.
MIN_PROMPT_TOKENS = 32
NUM_RATES = 3  # their median passes over a step that waited for a compilation, and the next, which then seems short


@dataclass(frozen=True)
class Arithmetic:
    """The FLOPs of a model's layers."""

    flops_per_token: float
    flops_per_cached_token: dict[int | None, int]  # by the window of the layers that spend them

    @classmethod
    def of(cls, model: Model) -> Self:
        layers = model.config.layers
        num_weights = 0.0
        for stage in model.stages:
            for name, cut in stage.cuts.items():
                if name.layer is not None:
                    used_share = layers[name.layer].feed_forward.expert_share if name.experts else 1
                    num_weights += used_share * math.prod(cut.axes.shape(name.experts))
        by_window = Counter[int | None]()
        for layer in layers:
            if not isinstance(cache := layer.mixer.cache, FixedState):
                by_window[cache.window] += layer.mixer.flops_per_cached_token
        return cls(2 * num_weights, dict(by_window))

    def flops(self, positions: range) -> float:
        context = (positions.start + positions.stop) / 2
        attention = sum(each * min(context, window or context) for window, each in self.flops_per_cached_token.items())
        return len(positions) * (self.flops_per_token + attention)


class Pace:
    """Learns how fast the devices compute, from the times at which steps are queued and their results arrive."""

    def __init__(self, arithmetic: Arithmetic, step_sizes: list[int], clock: Callable[[], float]) -> None:
        """`step_sizes` are the token counts that waste no time on padding, in rising order."""
        self.arithmetic = arithmetic
        self.step_sizes = step_sizes
        self._clock = clock
        self._rates: deque[float] = deque(maxlen=NUM_RATES)
        self._last_result_at = -math.inf
        self._untimed: list[StepPlan] = []
        self._untimed_since = 0.0

    @property
    def flops_per_step(self) -> float:
        """Nothing, until a step has been timed."""
        return STEP_SECONDS * statistics.median_low(self._rates) if self._rates else 0

    def step_was_collected(self, plan: StepPlan, queued_at: float) -> None:
        """The host does not wait for a step that has no logits, so that one is timed together with the next."""
        if not plan.chunks:
            return
        if plan.only_decodes and not self._untimed:
            self._last_result_at = self._clock()
            return
        if not self._untimed:
            self._untimed_since = max(queued_at, self._last_result_at)
        self._untimed.append(plan)
        if not plan.num_logits:
            return
        self._last_result_at = self._clock()
        seconds = self._last_result_at - self._untimed_since
        plans, self._untimed = self._untimed, []
        num_prompt_tokens = sum(each.num_tokens - len(each.chunks) for each in plans)  # roughly
        if seconds > 0 and num_prompt_tokens >= MIN_PROMPT_TOKENS / 2:
            flops = sum(self.arithmetic.flops(chunk.positions) for each in plans for chunk in each.chunks)
            self._rates.append(flops / seconds)


class Budget:
    """What is left of the step that is being planned. Without a `pace`, only tokens count."""

    def __init__(self, plan: StepPlan, max_tokens: int, pace: Pace | None) -> None:
        self._plan = plan
        self._max_tokens = max_tokens
        self._pace = pace
        self._num_counted_chunks = 0
        self._counted_flops = 0.0
        self._num_decoding = 0

    @property
    def num_tokens(self) -> int:
        return self._max_tokens - self._plan.num_tokens

    def allowance(self, sequence: Sequence) -> int:
        """The most tokens for this sequence. Time never holds back one that is decoding."""
        if sequence.is_decoding:
            self._num_decoding += 1 + len(sequence.draft_token_ids)
        elif self._pace:
            unread = range(sequence.num_computed_tokens, sequence.num_tokens)
            self._max_tokens = min(self._max_tokens, self._step_tokens_in_time(self._pace, unread))
        return self.num_tokens

    def _step_tokens_in_time(self, pace: Pace, unread: range) -> int:
        """However long it takes, prompts get a few tokens, and as many as the decoding sequences."""
        flops, chunks = pace.arithmetic.flops, self._plan.chunks
        self._counted_flops += sum(flops(chunk.positions) for chunk in chunks[self._num_counted_chunks :])
        self._num_counted_chunks = len(chunks)
        counts = range(1, len(unread) + 1)
        flops_left = pace.flops_per_step - self._counted_flops
        num_fitting = bisect.bisect(counts, flops_left, key=lambda count: flops(unread[:count]))
        if num_fitting == len(unread):
            return self._max_tokens
        least = max(self._num_decoding + max(MIN_PROMPT_TOKENS, self._num_decoding), self._plan.num_tokens + 1)
        sizes = pace.step_sizes
        first_enough = bisect.bisect_left(sizes, least)
        last_in_time = bisect.bisect(sizes, self._plan.num_tokens + num_fitting) - 1
        return sizes[min(max(first_enough, last_in_time), len(sizes) - 1)]
