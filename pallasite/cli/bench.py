"""`pallasite bench`: the report goes to standard output, and progress to standard error."""

import contextlib
import dataclasses
import json
import os
import warnings
from pathlib import Path
from typing import Annotated

import typer

from pallasite.bench.measuring import Report, measure_engine, measure_server, workloads_of
from pallasite.bench.settings import BenchSettings
from pallasite.bench.tables import as_text, too_few_requests
from pallasite.cli.plan import MODEL_HELP, PLANNED, JsonFlag
from pallasite.model.errors import OptionError
from pallasite.runtime.config.options import DEFAULT_MODEL, EngineOptions

INCOMPLETE = 3  # the exit status when requests failed or runs are missing; 1 is a crash, and 2 a refusal


def bench(
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: {DEFAULT_MODEL}, or a server's first.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Measure this OpenAI-compatible server, such as http://localhost:8000/v1.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The server's name for the model, if another.")] = None,
    api_key: Annotated[str | None, typer.Option(help="The server's key. Default: PALLASITE_API_KEY.")] = None,
    as_json: JsonFlag = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with pictures, too.")] = None,
    *,
    settings: BenchSettings,
    options: EngineOptions,
) -> None:
    """Measure latency, throughput, utilization and cost: of the engine, or of a server."""
    if html and (html.is_dir() or not os.access(html if html.exists() else html.parent, os.W_OK)):
        raise OptionError(f"{html} cannot be written; name a file in a folder that exists")
    if url is not None:
        _refuse_unused(settings, options)
        key = api_key or os.environ.get("PALLASITE_API_KEY")
        report = measure_server(url, model, served_model_name, key, settings, options)
    elif served_model_name or api_key:
        raise OptionError("--served-model-name and --api-key are for a server; add --url, or leave them out")
    else:
        report = _measure_here(model or DEFAULT_MODEL, settings, options)
    print(json.dumps(report) if as_json else as_text(report), flush=True)
    if as_json and (caution := too_few_requests(report)):
        warnings.warn(caution, stacklevel=1)
    if html:
        _write_page(html, report)
    if not report["complete"] or any(run["failed"] for run in report["runs"]):
        raise typer.Exit(INCOMPLETE)


def _measure_here(model: str, settings: BenchSettings, options: EngineOptions) -> Report:
    workloads = workloads_of(settings, options)  # a bad file is refused before the model loads

    from pallasite.llm import open_engine
    from pallasite.plan.sources import found, is_built_in, runnable

    with contextlib.ExitStack() as stack:
        source: str | Path = model
        if is_built_in(model) or options.load_format == "dummy":
            source, options = stack.enter_context(
                runnable(stack.enter_context(found(model, options.revision)), options)
            )
        engine = stack.enter_context(contextlib.closing(open_engine(source, dataclasses.asdict(options))))
        return measure_engine(
            engine, model + " (random weights)" * (options.load_format == "dummy"), settings, workloads
        )


def _refuse_unused(settings: BenchSettings, options: EngineOptions) -> None:
    """With a URL, the engine's options only say what the server runs."""
    used = ["seed", *((*PLANNED, "revision") if settings.hardware else ())]
    used += ("tensor_parallel_size", "pipeline_parallel_size") if settings.price else ()
    for field in dataclasses.fields(options):
        if field.name not in used and getattr(options, field.name) != field.default:
            raise OptionError(
                f"{field.name} has no effect on a server; leave it out, and set it where the server starts"
            )


def _write_page(path: Path, report: Report) -> None:
    from pallasite.bench.page import as_html

    try:
        path.write_text(as_html(report), "utf-8", "replace")
    except OSError as error:
        raise OptionError(f"{path} cannot be written ({error.strerror}); name another file") from None
