"""`pallasite finetune`: train a LoRA adapter on a file of examples."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from pallasite.cli.flags import ModelArgument, Only
from pallasite.finetuning.settings import MODEL_OPTIONS, FinetuneSettings
from pallasite.runtime.config.options import EngineOptions


def finetune(
    model: ModelArgument,
    data: Annotated[Path, typer.Option(help="JSONL of chats or texts to learn from.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The adapter's folder.", show_default=False)],
    settings: FinetuneSettings,
    options: Annotated[EngineOptions, Only(*MODEL_OPTIONS)],
    eval_data: Annotated[Path | None, typer.Option(help="JSONL that only measures the loss.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace the adapter in that folder.")
    ] = False,
) -> None:
    """Train a LoRA adapter that PEFT opens. Run it again to resume."""
    from pallasite.finetuning import job

    chosen = dataclasses.asdict(settings) | {name: getattr(options, name) for name in MODEL_OPTIONS}
    job.finetune(model, data, output, eval_data=eval_data, overwrite=overwrite, **chosen)
