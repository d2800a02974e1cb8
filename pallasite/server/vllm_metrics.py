"""The metrics once more, under the names and labels that vLLM's dashboards and routers read."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

SAME_NAMES = (
    *("num_requests_running", "num_requests_waiting", "num_preemptions", "prefix_cache_hits", "generation_tokens"),
    *("time_to_first_token_seconds", "e2e_request_latency_seconds"),
    *("request_prompt_tokens", "request_generation_tokens"),
)
# Ours to vLLM's, without the prefixes. Where vLLM has renamed one, both names are still read.
VLLM_NAMES: dict[str, tuple[str, ...]] = {name: (name,) for name in SAME_NAMES} | {
    "kv_cache_usage_perc": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    "inter_token_latency_seconds": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    "prompt_tokens": ("prompt_tokens", "prefix_cache_queries"),
    "sequences_finished": ("request_success",),
}
VLLM_LABEL_VALUES = {("finished_reason", "tool_calls"): "stop"}


class WithVllmNames(Collector):
    """Both names of a metric come from one reading, so they always agree."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self._registry = registry
        self._labels = {"engine": "0", "model_name": model_name}

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            yield metric
            for name in VLLM_NAMES.get(metric.name.removeprefix("pallasite_"), ()):
                yield self._renamed(metric, f"vllm:{name}")

    def _renamed(self, metric: Metric, name: str) -> Metric:
        totals = defaultdict[tuple[str, tuple[tuple[str, str], ...]], float](float)
        for sample in metric.samples:
            labels = tuple((key, VLLM_LABEL_VALUES.get((key, value), value)) for key, value in sample.labels.items())
            if (suffix := sample.name.removeprefix(metric.name)) != "_created":
                totals[suffix, labels] += sample.value
        renamed = Metric(name, metric.documentation, metric.type)
        for (suffix, labels), value in totals.items():
            renamed.add_sample(name + suffix, self._labels | dict(labels), value)
        return renamed
