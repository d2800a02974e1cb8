"""Will it fit, how fast can it be, and at what cost."""

import dataclasses
import math
from typing import Any

from pallasite.plan.deployment import Deployment
from pallasite.plan.reserves import batch_bounds
from pallasite.plan.roofline import cost_per_million
from pallasite.runtime.config.options import MOST_SEQUENCES

VERSION = 1  # of the plan's JSON
CONTEXT = 2048
# Tensor and pipeline sizes, by their count of devices. All-reduces stay within a host of eight.
LAYOUTS = [(1, 1), (2, 1), (4, 1), *((8, stages) for stages in range(1, 9))]
Plan = dict[str, Any]


def make_plan(deployment: Deployment, batch_size: int, context: int | None = None, price: float | None = None) -> Plan:
    whole, options = deployment.whole, deployment.options
    context = context or min(CONTEXT, whole.config.context_length)
    largest = deployment.max_batch_size(context) if context <= whole.config.context_length else 0
    per_token, communication = deployment.decode_seconds(batch_size, context)
    rates = {"input": context / deployment.prefill_seconds(context, among_many=True), "output": batch_size / per_token}
    hourly = price and price * deployment.priced_devices
    return {
        "version": VERSION,
        "device": deployment.device.device_kind,
        "tensor_parallel_size": options.tensor_parallel_size,
        "pipeline_parallel_size": options.pipeline_parallel_size,
        "weight_formats": whole.formats.used,
        "kv_cache_dtype": whole.cache_dtype,
        "batch_size": batch_size,
        "context": context,
        "fits": batch_size <= largest,
        "why_not": None if batch_size <= largest else _why_not(deployment, batch_size, context),
        "weight_bytes": deployment.weight_bytes,
        "kv_cache_bytes": deployment.cache_bytes(batch_size, context),
        "memory_bytes": deployment.memory_bytes * deployment.priced_devices,
        "max_batch_size": largest,
        "batch_bounds": batch_bounds(deployment, context, largest) if context <= whole.config.context_length else [],
        "critical_batch_size": deployment.critical_batch_size(),
        "peaks": dataclasses.asdict(deployment.peaks),
        "time_to_first_token": deployment.prefill_seconds(context),
        "time_per_output_token": per_token,
        "communication_time_per_token": communication if deployment.link or deployment.devices == 1 else None,
        **{f"{side}_tokens_per_second": rate for side, rate in rates.items()},
        **{
            f"cost_per_million_{side}_tokens": hourly and cost_per_million(hourly, rate) for side, rate in rates.items()
        },
        "smallest_setups": _smallest_setups(deployment, batch_size, context),
    }


def _why_not(deployment: Deployment, batch_size: int, context: int) -> str:
    if context > (limit := deployment.whole.config.context_length):
        return f"the model's context is {limit:,} tokens"
    if batch_size > MOST_SEQUENCES:
        return f"the engine runs at most {MOST_SEQUENCES:,} sequences at once"
    if deployment.weight_bytes > deployment.memory_bytes * deployment.priced_devices:
        return "the weights alone are larger than the memory"
    return "the weights and the working space leave too little memory for the cache"


def _smallest_setups(deployment: Deployment, batch_size: int, context: int) -> list[dict[str, Any]]:
    """The fewest devices for the weights as asked, and for each smaller format that needs fewer still."""
    if context > deployment.whole.config.context_length or batch_size > MOST_SEQUENCES:
        return []
    asked, layers = deployment.whole.formats.quantization, len(deployment.whole.config.layers)
    smaller = [] if deployment.blueprint.quantized_as else {None: ["int8", "int4"], "int4": []}.get(asked, ["int4"])
    layouts = [
        (tensor, stages) for tensor, stages in LAYOUTS if stages <= layers and tensor * stages <= _most(deployment)
    ]
    setups = []
    for quantization in (asked, *smaller):
        for index, (tensor, stages) in enumerate(layouts):
            setup: Any = {
                "quantization": quantization,
                "tensor_parallel_size": tensor,
                "pipeline_parallel_size": stages,
            }
            other = dataclasses.replace(deployment, options=dataclasses.replace(deployment.options, **setup))
            if other.max_batch_size(context) >= batch_size:
                setups.append({"devices": other.devices, **setup})
                layouts = layouts[:index]
                break
    return setups


def _most(deployment: Deployment) -> float:
    if deployment.card:
        return math.inf
    return 1 if deployment.device.platform == "cpu" else deployment.device.client.device_count()
