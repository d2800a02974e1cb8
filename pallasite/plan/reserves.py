"""From the plain sum of weights and cache to the largest batch: each reserve of a GPU's memory, and what it costs."""

from typing import Any

from pallasite.plan.deployment import Deployment


def batch_bounds(deployment: Deployment, context: int, max_batch_size: int) -> list[dict[str, Any]]:
    """First the plain bound, and then the bound after each reserve. Bytes are those of one device."""
    card, share = deployment.card, deployment.options.gpu_memory_utilization
    if deployment.device.platform == "cpu":
        return []  # nothing is reserved there
    reserves = {}
    memory = deployment.memory_bytes
    if card:
        memory, usable = int(card.nominal_gibibytes * 2**30), int(card.usable_gibibytes * 2**30)
        reserves["what the driver keeps"] = memory - usable
        reserves[f"what gpu_memory_utilization {share:g} leaves unused"] = usable - deployment.memory_bytes
    reserves["a step's working space"] = deployment.working_bytes(context)

    def bound(free: int) -> int:
        stages = zip(deployment.stages, deployment.cache_bytes_a_device(1, context), strict=True)
        return max(0, min((free - stage.weight_bytes) // cache_bytes for stage, cache_bytes in stages))

    bounds: list[dict[str, Any]] = [{"reserve": None, "bytes": memory, "max_batch_size": bound(memory)}]
    for reserve, size in reserves.items():
        memory -= size
        bounds.append({"reserve": reserve, "bytes": size, "max_batch_size": bound(memory)})
    if max_batch_size < bound(memory):
        last = "2% for gaps, and the engine's limits"
        bounds.append({"reserve": last, "bytes": None, "max_batch_size": max_batch_size})
    return bounds
