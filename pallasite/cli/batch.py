"""`pallasite batch`: records go to the output file, everything else to standard error."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import pallasite
from pallasite.cli.flags import AdapterFlag, ModelArgument
from pallasite.model.errors import OptionError
from pallasite.runtime.config.options import DEFAULT_MODEL, EngineOptions
from pallasite.runtime.config.sampling_params import SamplingParams

SOME_LINES_FAILED = 3  # 1 is a crash, and 2 a refusal
RARE: dict[str, Any] = {"rich_help_panel": "More on the job"}


def batch(
    input: Annotated[
        Path, typer.Argument(help="Rows, as CSV, TSV, Parquet, JSON, JSONL or plain text.", show_default=False)
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A table (.csv, .tsv, .parquet), or else JSONL.", show_default=False),
    ],
    model: ModelArgument = DEFAULT_MODEL,
    template: Annotated[
        str | None, typer.Option(help='A prompt made of columns, such as "Classify: {title}", or a file with one.')
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(help="A JSON schema for the answers, or a file with one. Its fields become columns.")
    ] = None,
    choices: Annotated[
        list[str] | None, typer.Option(help="The answers to choose from, with commas between; or repeat the flag.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for every prompt; implies --chat.")] = None,
    adapter: AdapterFlag = None,
    limit: Annotated[int | None, typer.Option(help="Answer only this many rows; a later run goes on.")] = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Answer the failed rows again; --max-tokens may be larger.")
    ] = False,
    format: Annotated[
        str | None, typer.Option(help="jsonl, csv (or TSV), parquet or text, if the name does not tell.", **RARE)
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model that OpenAI lines ask for.", **RARE)] = None,
    ray: Annotated[str | None, typer.Option(help="Run on Ray: local, or a cluster's HOST:PORT.", **RARE)] = None,
    replicas: Annotated[int | None, typer.Option(help="Copies of the model on Ray. Default: 1.", **RARE)] = None,
    *,
    sampling: SamplingParams,
    options: EngineOptions,
) -> None:
    """Answer each row of a file. After any stop, the same command resumes."""
    with _stoppable("Stopped. What was finished is kept; the same command resumes."):
        summary = pallasite.run_batch(
            input,
            output,
            model,
            sampling,
            format=format,
            template=template,
            json_schema=json_schema,
            choices=_listed(choices),
            chat=chat,
            system=system,
            lora_request=None if adapter is None else pallasite.LoRARequest(adapter, 1, adapter),
            limit=limit,
            retry_errors=retry_errors,
            served_model_name=served_model_name,
            ray=ray,
            replicas=replicas,
            **dataclasses.asdict(options),
        )
    print(f"{output}: {summary}", file=sys.stderr)
    if summary.num_errors:
        raise typer.Exit(SOME_LINES_FAILED)


def _listed(choices: list[str] | None) -> list[str] | None:
    """A flag that is given once holds the whole list. If it is repeated, a choice may have commas of its own."""
    if choices and len(choices) == 1:
        listed = [choice.strip() for choice in choices[0].split(",")]
        if len(listed) == 1:
            raise OptionError(f"--choices has only {listed[0]!r}; put commas between them, as in --choices yes,no")
        return listed
    return choices or None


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
