"""`pallasite export`: write a model as a folder that transformers opens."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pallasite.cli.flags import ModelArgument


def export(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", show_default=False)],
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to merge in: a folder or a hub id.")] = None,
    dtype: Annotated[
        str, typer.Option(help="One of float32, bfloat16, float16, or auto for the smallest that loses nothing.")
    ] = "auto",
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a model on the hub.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in that folder.")] = False,
) -> None:
    """Write a model as safetensors that transformers opens, perhaps with an adapter merged."""
    from pallasite.model.checkpoints.export import export as write
    from pallasite.model.checkpoints.loading import Blueprint
    from pallasite.progress import progress_bar

    with progress_bar("Exporting") as progress:
        write(Blueprint.find(model, revision), None, output, adapter, dtype, overwrite, progress)
    print(f"Exported to {output}.", file=sys.stderr)
