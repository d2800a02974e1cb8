"""`pallasite serve`."""

import contextlib
import dataclasses
from typing import Annotated

import typer

import pallasite
from pallasite.cli.flags import ModelArgument
from pallasite.runtime.config.options import EngineOptions
from pallasite.server.options import ServerOptions, lora_requests, read_lora_modules


def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="PALLASITE_API_KEY", help="The key that clients need.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API; repeat it for more. Default: MODEL.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FOLDER: a LoRA adapter that clients ask for by NAME; repeat it for more."),
    ] = None,
    max_queue: Annotated[int, typer.Option(help="With this many sequences waiting, calls get 429.")] = (
        ServerOptions.max_queue
    ),
    upload_timeout: Annotated[float, typer.Option(help="A body that stalls for this many seconds gets 408.")] = (
        ServerOptions.upload_timeout
    ),
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Let web pages from this origin call the server; repeat it for more.")
    ] = None,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long calls may go on after SIGTERM.")] = 25,
    *,
    options: EngineOptions,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    checked = ServerOptions(
        api_key=api_key,
        served_model_name=served_model_name,
        max_queue=max_queue,
        upload_timeout=upload_timeout,
        allowed_origins=allowed_origins,
    )
    modules = read_lora_modules(lora_modules or ())
    adapters = lora_requests(modules, checked.model_names or [model])
    from pallasite.lora.preloading import preload
    from pallasite.server import create_app, process

    if options.process_id == 0:  # on the other hosts, loading the model never returns
        process.listen(host, port).close()  # a port in use is refused now, not after minutes of loading
    if adapters:
        options = preload(model, options, adapters).options
    with contextlib.closing(pallasite.AsyncLLM(model, **dataclasses.asdict(options))) as llm:
        app = create_app(llm, **dataclasses.asdict(checked), lora_modules=modules)
        process.run(app, host, port, drain_seconds, has_key=api_key is not None)
