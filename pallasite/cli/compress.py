"""`pallasite compress`: write a smaller model to a folder that `LLM` opens."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from pallasite.cli.flags import ModelArgument
from pallasite.model.errors import OptionError
from pallasite.runtime.config.options import EngineOptions

CALIBRATION_TOKENS = 12_288


def compress(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", show_default=False)],
    quantization: Annotated[
        str | None, typer.Option(help="Format of the weights: int8, int4, fp8, nvfp4 or mxfp4.")
    ] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="TEXTFILE", help="Win quality back by matching the original on this text.")
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(min=512, help=f"More take longer and fit better. Default: {CALIBRATION_TOKENS:,}."),
    ] = None,
    drop_layers: Annotated[int, typer.Option(min=0, help="Remove this many layers, those that matter least.")] = 0,
    mlp_width: Annotated[
        int | None, typer.Option(min=1, help="Keep this many channels of each feed-forward, those that matter most.")
    ] = None,
    heads: Annotated[int | None, typer.Option(min=1, help="Keep this many attention heads in each layer.")] = None,
    kv_heads: Annotated[
        int | None, typer.Option(min=1, help="Keep this many KV heads in each layer, which also shrinks the cache.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a model on the hub.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a saved model in that folder.")] = False,
) -> None:
    """Quantize or prune a model, and save it."""
    EngineOptions(quantization=quantization, revision=revision)  # checks them as every other command does
    if calibration_tokens and not calibrate:
        raise OptionError("--calibration-tokens needs a text; give one with --calibrate")
    if calibrate and quantization in ("nvfp4", "mxfp4"):
        raise OptionError(f"--calibrate cannot round to {quantization}; leave it out, or choose int4, int8 or fp8")

    from pallasite import compression
    from pallasite.model.checkpoints.loading import Blueprint
    from pallasite.model.checkpoints.saved import check_destination
    from pallasite.model.training.widths import Widths

    check_destination(output, overwrite)
    tokens, widths = calibration_tokens or CALIBRATION_TOKENS, Widths(mlp_width, heads, kv_heads)
    recipe = compression.Recipe(quantization, calibrate, tokens, drop_layers, widths)
    say = functools.partial(print, file=sys.stderr, flush=True)
    size = compression.compress(Blueprint.find(model, revision), output, recipe, overwrite, say)
    say(f"Saved {size / 1e6:,.1f} MB of weights in {output}.")
