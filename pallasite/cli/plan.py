"""`pallasite plan`: will a model fit, how fast can it run, and at what cost."""

import contextlib
import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pallasite.cli.flags import Only
from pallasite.model.errors import OptionError
from pallasite.model.known_sizes import CONFIGS
from pallasite.plan.hardware import HARDWARE_NAMES, LOCAL, PRICE, card_named
from pallasite.plan.wording import as_text
from pallasite.runtime.config.options import EngineOptions

if TYPE_CHECKING:
    from pallasite.plan.deployment import Deployment

QUICK_SECONDS = 60  # at best, of a measurement that is made unasked
PLANNED = ("dtype", "quantization", "kv_cache_dtype", "tensor_parallel_size", "pipeline_parallel_size")
PlannedOptions = Annotated[
    EngineOptions, Only(*PLANNED, "max_num_batched_tokens", "gpu_memory_utilization", "revision")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MODEL_HELP = f"A hub id, a folder, or a built-in size: {', '.join(CONFIGS)}."


def plan(
    model: Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)],
    hardware: Annotated[str, typer.Option(metavar="NAME", help=f"One of {HARDWARE_NAMES}.", show_default=False)],
    batch_size: Annotated[int, typer.Option(min=1, max=2**20, help="Sequences that run at once.")] = 1,
    context: Annotated[
        int | None, typer.Option(min=1, max=2**30, help="Tokens in each. Default: 2,048, or the model's if less.")
    ] = None,
    price: Annotated[float | None, typer.Option(help="Price of one device for an hour.")] = None,
    measure: Annotated[
        bool | None, typer.Option(help="With local hardware, run the model too. Default: if that is quick.")
    ] = None,
    as_json: JsonFlag = False,
    *,
    options: PlannedOptions,
) -> None:
    """Say from a model's config alone whether it fits, how fast it can run, and at what cost."""
    card = card_named(hardware)
    if price is not None and not PRICE.accepts(price):
        raise OptionError(f"price is {price}, but must be {PRICE.description}")
    if measure and card:
        raise OptionError(f"only this machine can be measured; leave out --measure, or give --hardware {LOCAL}")

    from pallasite.plan.deployment import Deployment
    from pallasite.plan.planning import make_plan
    from pallasite.plan.sources import found

    with found(model, options.revision) as blueprint:
        deployment = Deployment(blueprint, card, options)
        answer = {"model": model, "hardware": hardware.lower(), **make_plan(deployment, batch_size, context, price)}
        wanted = not card and measure is not False
        obstacle = _obstacle(deployment, answer, insist=bool(measure)) if wanted else None
        answer["measured"] = _measure(deployment, answer, price) if wanted and not obstacle else None
    answer["notes"] = [f"Nothing was measured, since {obstacle}."] if obstacle else []
    if answer["communication_time_per_token"] is None:
        answer["notes"].append("The times leave out communication, since the link between these devices is not known.")
    print(json.dumps(answer) if as_json else as_text(answer))


def _obstacle(deployment: "Deployment", answer: dict[str, Any], insist: bool) -> str | None:
    from pallasite.bench.probe import LEAST_CONTEXT, least_seconds

    if not answer["fits"]:
        return "it does not fit"
    if answer["context"] < LEAST_CONTEXT:
        return f"that needs a context of at least {LEAST_CONTEXT}"
    if deployment.devices > (present := deployment.device.client.device_count()):
        return f"JAX sees only {present} of the {deployment.devices} devices"
    if not insist and (seconds := least_seconds(answer)) > QUICK_SECONDS:
        return f"that would take over {seconds:,.0f} seconds; add --measure to wait for it"
    return None


def _measure(deployment: "Deployment", answer: dict[str, Any], price: float | None) -> dict[str, float]:
    from pallasite.bench.probe import probe
    from pallasite.llm import open_engine
    from pallasite.plan.roofline import cost_per_million
    from pallasite.plan.sources import runnable

    batch_size, context = answer["batch_size"], answer["context"]
    sizes: dict[str, Any] = {"max_model_len": context, "max_num_seqs": batch_size}
    if deployment.device.platform == "cpu":  # where the default pool is modest
        sizes["kv_cache_memory_bytes"] = max(deployment.cache_bytes_a_device(batch_size, context))
    with (
        runnable(deployment.blueprint, dataclasses.replace(deployment.options, **sizes)) as (folder, options),
        contextlib.closing(open_engine(folder, dataclasses.asdict(options))) as engine,
    ):
        measured = probe(engine, batch_size, context)
    if price:
        hourly = price * deployment.priced_devices
        measured["cost_per_million_output_tokens"] = cost_per_million(hourly, measured["output_tokens_per_second"])
    return measured
