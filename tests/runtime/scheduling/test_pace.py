"""Steps sized by their time, on a pretend device with a pretend clock."""

from itertools import pairwise

import pytest
import tiny

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.cache.manager import CacheManager
from pallasite.runtime.driver import Driver
from pallasite.runtime.scheduling import pace
from pallasite.runtime.scheduling.pace import MIN_PROMPT_TOKENS, Arithmetic, Pace
from pallasite.runtime.scheduling.scheduler import Scheduler
from pallasite.runtime.scheduling.sequence import Sequence

STEP_TOKENS = 512
EVERY_SIZE = list(range(1, STEP_TOKENS + 1))
POWERS_OF_TWO = [2**power for power in range(10)]


class Machine:
    """The host works a step ahead. Attention is half again as slow as the scheduler believes."""

    def __init__(self, seconds_per_token=0.004, step_sizes=EVERY_SIZE):
        self.now = self.busy_until = 0.0
        self.seconds_per_token, self.step_sizes = seconds_per_token, step_sizes
        self.pace = Pace(Arithmetic(7500, {None: 1}), step_sizes, lambda: self.now)
        self.scheduler = Scheduler(CacheManager(2000, CacheGeometry(32, (None,), STEP_TOKENS)), 256, pace=self.pace)
        self.queued, self.arrivals, self.chunks = [], {}, {}

    def add(self, length, streamed=False):
        sequence = Sequence(
            token_ids=[len(self.arrivals)] * length,
            num_prompt_tokens=length,
            params=SamplingParams(),
            max_length=length + 1000,
            next_logits_position=length - 1,
            is_streamed=streamed,
        )
        self.arrivals[sequence], self.chunks[sequence] = [], []
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        plan = self.scheduler.plan()
        padded = next(size for size in self.step_sizes if size >= plan.num_tokens)
        attention = sum(sum(chunk.positions) for chunk in plan.chunks) / 5000
        self.busy_until = max(self.busy_until, self.now) + (5 + padded + attention) * self.seconds_per_token
        self.queued.append((plan, self.now, self.busy_until))
        if len(self.queued) > 1:
            self.collect(*self.queued.pop(0))

    def collect(self, plan, queued_at, done_at):
        if plan.num_logits:
            self.now = max(self.now, done_at)
        self.pace.step_was_collected(plan, queued_at)
        for chunk in plan.chunks:
            self.chunks[chunk.sequence].append(len(chunk.positions))
            if chunk.logits_positions:
                chunk.sequence.token_ids.append(0)
                self.arrivals[chunk.sequence].append(self.now)

    def start(self, count, streamed):
        sequences = [self.add(4, streamed) for _ in range(count)]
        for _ in range(4):
            self.step()
        return sequences

    def read(self, *lengths):
        """The last prompt's chunks, and how long it took."""
        start = self.now
        *_, last = [self.add(length) for length in lengths]
        while not self.arrivals[last]:
            self.step()
        return self.chunks[last], self.now - start

    def longest_wait(self, sequences):
        return max(later - earlier for each in sequences for earlier, later in pairwise(self.arrivals[each]))


@pytest.mark.parametrize("step_sizes", [EVERY_SIZE, POWERS_OF_TWO])
def test_streams_never_wait_half_a_second_for_long_prompts(step_sizes):
    machine = Machine(step_sizes=step_sizes)
    streams = machine.start(4, streamed=True)
    machine.read(4000, 20, 50, 3000)
    assert 0.3 < machine.longest_wait(streams) < 0.5


def test_pacing_costs_a_prompt_under_a_tenth_of_its_speed():
    paced, unpaced = Machine(), Machine()
    paced.start(4, streamed=True)
    unpaced.start(4, streamed=False)
    assert unpaced.read(4000)[1] / paced.read(4000)[1] > 0.9


def test_steps_are_whole_when_nobody_watches():
    machine = Machine()
    machine.start(4, streamed=False)
    assert machine.read(1200)[0] == [508, 508, 184]
    machine = Machine()
    machine.add(1200, streamed=True)  # its own prompt holds up no stream
    assert machine.scheduler.plan().num_tokens == STEP_TOKENS


def test_a_fast_device_soon_takes_whole_steps():
    machine = Machine(seconds_per_token=1e-5)
    machine.start(4, streamed=True)
    assert machine.read(2000)[0][:4] == [MIN_PROMPT_TOKENS, MIN_PROMPT_TOKENS, 508, 508]


@pytest.mark.parametrize(("num_streams", "least"), [(4, MIN_PROMPT_TOKENS), (100, 100)])
def test_a_slow_device_still_reads_prompts_and_serves_every_stream_in_each_step(num_streams, least):
    machine = Machine(seconds_per_token=0.1)
    streams = machine.start(num_streams, streamed=True)
    assert machine.read(10 * least)[0] == [least] * 10
    assert len({len(machine.arrivals[stream]) for stream in streams}) == 1


def test_one_stall_is_passed_over_but_a_slower_machine_is_followed():
    machine = Machine(seconds_per_token=0.002)
    machine.start(1, streamed=True)
    machine.read(1000)
    usual = machine.pace.flops_per_step
    machine.busy_until += 30
    chunks, _ = machine.read(1000)
    assert min(chunks[:-1]) > 0.75 * pace.STEP_SECONDS / machine.seconds_per_token
    machine.seconds_per_token *= 2
    machine.read(1000)
    assert machine.pace.flops_per_step == pytest.approx(usual / 2, rel=0.1)


def test_attention_is_counted_no_further_than_its_window():
    arithmetic = Arithmetic(100, {None: 1, 50: 2})
    assert arithmetic.flops(range(10, 30)) == 20 * (100 + 20 + 2 * 20)
    assert arithmetic.flops(range(990, 1010)) == 20 * (100 + 1000 + 2 * 50)


def test_a_stream_paces_the_engine_and_changes_no_bit(tiny_folder, monkeypatch):
    monkeypatch.setattr(pace, "STEP_SECONDS", 0)  # so that no clock decides
    engine = engine_of(LLM(tiny_folder, enable_prefix_caching=False))
    params = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1)

    def run(streamed):
        stream, long = (engine.make_request(tiny.random_prompt(length), params) for length in (5, 200))
        driver = Driver(engine)
        driver.add([stream], streamed)
        driver.step()
        driver.add([long])
        while not long.num_generated_tokens:
            driver.step()
        num_meanwhile = stream.num_generated_tokens
        list(driver.steps())
        return num_meanwhile, [request.output().outputs for request in (stream, long)]

    (unpaced, expected), (paced, outputs) = run(streamed=False), run(streamed=True)
    assert (unpaced, paced) == (2, 1 + -(-200 // MIN_PROMPT_TOKENS))
    assert outputs == expected
    layer_weights = sum(tensor.size for name, tensor in tiny.llama_tensors(tiny.LLAMA).items() if "layers" in name)
    assert Arithmetic.of(engine.model) == Arithmetic(2 * layer_weights, {None: 2 * 4 * 6 * 24})
