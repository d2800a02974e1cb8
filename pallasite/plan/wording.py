"""A plan as text."""

from collections.abc import Mapping
from typing import Any

from pallasite.plan import units

SPEEDS = {
    "time_to_first_token": ("Time to first token, one prompt", units.seconds),
    "time_per_output_token": ("Time per output token", units.seconds),
    "communication_time_per_token": ("  of which communication", units.seconds),
    "input_tokens_per_second": ("Input tokens a second", units.number),
    "output_tokens_per_second": ("Output tokens a second", units.number),
    "cost_per_million_input_tokens": ("Cost of 1M input tokens", units.number),
    "cost_per_million_output_tokens": ("Cost of 1M output tokens", units.number),
}


def as_text(plan: Mapping[str, Any]) -> str:
    devices = plan["tensor_parallel_size"] * plan["pipeline_parallel_size"]
    load = f"{plan['batch_size']:,} x {plan['context']:,} tokens"
    verdict = "fits" if plan["fits"] else f"does not fit: {plan['why_not']}"
    setups = [_setup(setup, plan["device"]) for setup in plan["smallest_setups"]] or ["none was found"]
    facts = [
        ["Weights", f"{units.size(plan['weight_bytes'])} ({' and '.join(plan['weight_formats'])})"],
        ["KV cache", f"{units.size(plan['kv_cache_bytes'])} ({plan['kv_cache_dtype']})"],
        ["Memory", f"{units.size(plan['memory_bytes'])} that the engine may use"],
        ["Largest batch", f"{plan['max_batch_size']:,}"],
        ["Compute-bound from", f"a batch of {plan['critical_batch_size']:,}"],
        ["Peaks a device", units.peaks(plan["peaks"])],
        *(["" if index else "Smallest set-up", setup] for index, setup in enumerate(setups)),
    ]
    parts = [f"{plan['model']} on {devices} x {plan['device']}, with {load}, {verdict}.", units.columns(facts, left=2)]
    if bounds := plan["batch_bounds"]:
        parts.append(units.columns([["", "A device", "Largest batch"], *map(_bound, bounds)]))
    return "\n\n".join([*parts, units.columns(_speeds(plan)), *plan["notes"]])


def _bound(bound: Mapping[str, Any]) -> list[str]:
    label = f"  less {bound['reserve']}" if bound["reserve"] else "Plain bound: weights and cache in all the memory"
    return [label, "" if bound["bytes"] is None else units.size(bound["bytes"]), f"{bound['max_batch_size']:,}"]


def _speeds(plan: Mapping[str, Any]) -> list[list[str]]:
    measured = plan["measured"]
    rows = [["", "At best" if plan["fits"] else "At best, if it fitted", *["Measured"] * bool(measured)]]
    for name, (label, shown) in SPEEDS.items():
        if plan[name]:
            beside = [shown(measured[name]) if name in measured else ""] if measured else []
            rows.append([label, shown(plan[name]), *beside])
    return rows


def _setup(setup: Mapping[str, Any], device: str) -> str:
    chosen = {name: value for name, value in setup.items() if name != "devices" and value not in (None, 1)}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items())
    return f"{setup['devices']} x {device}" + (f", with {flags}" if flags else "")
