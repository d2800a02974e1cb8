"""What /metrics reports."""

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.requests.output_processor import CompletionUpdate
from pallasite.runtime.requests.request import Request
from pallasite.step_thread import StepThread

SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7)]
TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
ANSWERED = {"stop", "length", "tool_calls"}

COMPILATIONS = Counter("pallasite_compilations", "Programs compiled or loaded. Flat once warm.", registry=None)


def _count_compilation(event: str, duration_secs: float, **details: str | int) -> None:
    if event.endswith("/backend_compile_duration"):
        COMPILATIONS.inc()


jax.monitoring.register_event_duration_secs_listener(_count_compilation)


class Metrics:
    def __init__(self, steps: StepThread) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(COMPILATIONS)
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"pallasite_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            return Histogram(f"pallasite_{name}", help, buckets=buckets, registry=registry)

        for name, help, read in (
            ("num_requests_running", "Sequences in the batch.", lambda: steps.load.stats.num_running),
            ("num_requests_waiting", "Sequences in the queue.", lambda: steps.num_waiting),
            (
                "kv_cache_usage_perc",
                "Share of the pool in use, up to 1.",
                lambda: steps.load.stats.kv_cache_usage,
            ),
        ):
            Gauge(f"pallasite_{name}", help, registry=registry).set_function(read)
        self._first_token = histogram("time_to_first_token_seconds", "From a call's arrival to a first token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "Between a sequence's tokens.")
        self._latency = histogram("e2e_request_latency_seconds", "From a call's arrival to a prompt's last token.")
        self._prompt_length = histogram("request_prompt_tokens", "Length of each answered prompt.")
        self._output_length = histogram("request_generation_tokens", "Length of each finished output.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens read, cached or not.")
        self._prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter("num_preemptions", "Times that a sequence gave up its pages.")
        self._finished = counter(
            "sequences_finished", "By stop, length, tool_calls, abort or error.", "finished_reason"
        )
        self.errors = counter("http_errors", "Error responses.", "status")
        self._last_token_times: dict[Completion, float] = {}

    def advanced(self, update: CompletionUpdate) -> None:
        if update.error:
            return
        request, completion = update.request, update.completion
        previous_time = self._last_token_times.get(completion)
        self._last_token_times[completion] = update.time
        self._generated.inc(update.num_new_tokens)
        if previous_time is not None:
            self._between_tokens.observe(update.time - previous_time)
            return
        self._first_token.observe(update.time - request.arrival_time)
        if completion is request.completions[0]:
            self._prompt_tokens.inc(len(request.prompt_token_ids))
            self._prefix_hits.inc(request.num_cached_tokens)

    def ended(self, request: Request, failed: bool) -> None:
        completions = request.completions
        reasons = [completion.finish_reason or ("error" if failed else "abort") for completion in completions]
        for completion, reason in zip(completions, reasons, strict=True):
            self._last_token_times.pop(completion, None)
            self._finished.labels(reason).inc()
            self._preemptions.inc(completion.sequence.num_preemptions)
            if reason in ANSWERED:
                self._output_length.observe(len(completion.token_ids))
        if set(reasons) <= ANSWERED:
            self._prompt_length.observe(len(request.prompt_token_ids))
            self._latency.observe(max(each.last_token_time for each in completions) - request.arrival_time)
