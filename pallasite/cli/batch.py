"""`pallasite batch`: records go to the output file, everything else to standard error."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import pallasite
from pallasite.cli.flags import ModelFlag
from pallasite.runtime.options import DEFAULT_MODEL, EngineOptions
from pallasite.runtime.sampling_params import SamplingParams

SOME_LINES_FAILED = 3  # 1 is a crash, and 2 a refusal


def batch(
    input: Annotated[Path, typer.Argument(help="Prompts, as JSONL, CSV, TSV or plain text.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file of results.", show_default=False)],
    model: ModelFlag = DEFAULT_MODEL,
    format: Annotated[str | None, typer.Option(help="jsonl, csv (or TSV) or text, if the name does not tell.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for every prompt; implies --chat.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model that OpenAI requests ask for.")] = None,
    ray: Annotated[str | None, typer.Option(help="Run on Ray: local, or a cluster's HOST:PORT.")] = None,
    replicas: Annotated[int | None, typer.Option(help="Copies of the model on Ray. Default: 1.")] = None,
    *,
    sampling: SamplingParams,
    options: EngineOptions,
) -> None:
    """Answer a file of prompts. After any stop, the same command resumes."""
    with _stoppable(f"Stopped. {output} keeps what was finished; the same command resumes."):
        summary = pallasite.run_batch(
            input,
            output,
            model,
            sampling,
            format=format,
            chat=chat,
            system=system,
            served_model_name=served_model_name,
            ray=ray,
            replicas=replicas,
            **dataclasses.asdict(options),
        )
    print(f"{output}: {summary}", file=sys.stderr)
    if summary.num_errors:
        raise typer.Exit(SOME_LINES_FAILED)


@contextlib.contextmanager
def _stoppable(farewell: str) -> Iterator[None]:
    """A scheduler's SIGTERM unwinds as Ctrl-C does, so that a local Ray is cleaned up."""
    received = signal.SIGINT

    def terminate(*signal_and_frame: object) -> NoReturn:
        nonlocal received
        received = signal.SIGTERM
        raise KeyboardInterrupt

    usual_handler = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt:
        print(farewell, file=sys.stderr)
        raise typer.Exit(128 + received) from None
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
