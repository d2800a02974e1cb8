"""A whole benchmark: of an engine in this process, or of a server."""

import contextlib
import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pallasite.bench.series import Series
from pallasite.bench.settings import LENGTH_SPREAD, BenchSettings
from pallasite.bench.workloads import MIXES, SHORT, Workload, drawn_job, drawn_jobs
from pallasite.model.errors import OptionError, RequestError
from pallasite.plan.hardware import card_named, card_of_kind
from pallasite.runtime.collector import collecting_rarely
from pallasite.runtime.config.options import EngineOptions

if TYPE_CHECKING:
    from pallasite.llm import LLM
    from pallasite.runtime.engine import Engine

VERSION = 1  # of the report
Report = dict[str, Any]


def benchmark(llm: "LLM", **settings: Any) -> Report:
    """Measure a loaded model. The keywords are the flags of `pallasite bench`, and the result is its JSON."""
    from pallasite.llm import engine_of  # it imports JAX, which measuring a server does not need

    known = [field.name for field in dataclasses.fields(BenchSettings)]
    if unknown := settings.keys() - known:
        raise OptionError(f"benchmark has no setting {min(unknown)!r}; it takes {', '.join(known)}")
    chosen = BenchSettings(**settings)
    engine = engine_of(llm)
    return measure_engine(engine, engine.name, chosen, workloads_of(chosen, engine.options))


def workloads_of(settings: BenchSettings, options: EngineOptions) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for name in settings.workload:
        if name in MIXES:
            inputs, outputs = settings.input_tokens or MIXES[name][0], settings.output_tokens or MIXES[name][1]
            spread = LENGTH_SPREAD if settings.length_spread is None else settings.length_spread
            draw = functools.partial(drawn_jobs, inputs, outputs, spread, options.seed or 0)
            workload = Workload(f"{inputs:,} in, {outputs:,} out", draw)
        else:
            from pallasite.bench.files import read_workload

            workload = read_workload(Path(name).expanduser(), settings.output_tokens or SHORT, settings.num_requests)
            if workload.name in workloads:
                workload = dataclasses.replace(workload, name=name)
        workloads[workload.name] = workload
    return list(workloads.values())


def measure_engine(engine: "Engine", name: str, settings: BenchSettings, workloads: list[Workload]) -> Report:
    from pallasite.bench.in_process import EngineTarget
    from pallasite.plan.footprint import Footprint
    from pallasite.plan.peaks import peaks_of

    model, options, device = engine.model, engine.options, engine.devices[0]
    card = card_named(settings.hardware) if settings.hardware else card_of_kind(device.device_kind)
    if card and card.platform != device.platform:
        raise OptionError(f"hardware is {settings.hardware!r}, but the model runs on a {device.platform}; leave it out")
    target = EngineTarget(engine, options.seed or 0)
    series = Series(target, settings, options.seed or 0, 1 if device.platform == "cpu" else len(engine.devices))
    for workload in workloads:  # what is too long is refused before anything is timed
        try:
            target.prepare(workload.jobs(series.most_requests(workload)))
        except RequestError as error:
            advice = "" if workload.size else " (here, with input_tokens, output_tokens and length_spread)"
            raise RequestError(f"{error}{advice}") from None
    footprint = Footprint(model.config, model.ops, model.formats, model.cache_dtype, engine.max_step_tokens)
    series.limits = footprint, peaks_of(card or device, footprint) * series.devices
    engine.warm_up()
    target.run([drawn_job(1, 2)])
    formats = f"{' and '.join(model.formats.used)} weights, {model.cache_dtype} cache"
    runs_on = f"{len(engine.devices)} x {device.device_kind}; {model.ops.describe()}; {formats}"
    with collecting_rarely(options.max_num_seqs):  # as `LLM.generate` does
        report = _report(series, workloads, name, runs_on)
    return report | {"in_process": True, "options": dataclasses.asdict(options)}


def measure_server(
    url: str,
    model: str | None,
    served_model_name: str | None,
    api_key: str | None,
    settings: BenchSettings,
    options: EngineOptions,
) -> Report:
    """`model` and `options` describe what the server runs, for utilization and cost."""
    from pallasite.bench.remote import UrlTarget

    if settings.batching != ("continuous",) or settings.batch_size:
        raise OptionError("a server does its own batching; leave out batching and batch_size, or the URL")
    if settings.hardware and not model:
        raise OptionError("utilization needs the model's config; name the model, or leave out hardware")
    workloads, limits = workloads_of(settings, options), None
    devices = options.tensor_parallel_size * options.pipeline_parallel_size
    if settings.hardware and model:
        from pallasite.plan.deployment import Deployment
        from pallasite.plan.sources import found

        with found(model, options.revision) as blueprint:
            deployment = Deployment(blueprint, card_named(settings.hardware), options)
        devices = deployment.priced_devices
        limits = deployment.whole, deployment.peaks * devices
    with contextlib.closing(UrlTarget(url, served_model_name or model, api_key)) as target:
        target.warm_up(workloads[0].jobs(1)[0])
        series = Series(target, settings, options.seed or 0, devices, limits)
        return _report(series, workloads, target.model, target.url) | {"in_process": False, "options": None}


def _report(series: Series, workloads: list[Workload], model: str, runs_on: str) -> Report:
    complete, settings = series.measure(workloads), series.settings
    targets = {"seconds": settings.targets, "percentile": settings.percentile or "p90"}
    return {
        "version": VERSION,
        "pallasite": importlib.metadata.version("pallasite"),
        "model": model,
        "runs_on": runs_on,
        "peaks": dataclasses.asdict(series.limits[1]) if series.limits else None,
        "hourly_price": settings.price and settings.price * series.devices,
        "targets": targets if settings.targets else None,
        "highest_rates": series.highest_rates,
        "complete": complete,
        "runs": series.runs,
    }
