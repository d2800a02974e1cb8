"""From a model to a smaller saved one: prune, distil, round, and distil again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import OptionError
from pallasite.model.ops.reference import Ops
from pallasite.model.training.calibration import round_calibrated
from pallasite.model.training.named_tensors import NamedTensors, Windows
from pallasite.model.training.pruning import keep_layers, layers_to_keep
from pallasite.model.weights import WeightFormats
from pallasite.progress import progress_bar
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sharding.mesh import DeviceGroup
from pallasite.text_file import read_text, sampled_windows

WINDOW = 256
HELD_OUT = 2  # windows that only judge whether distilling helped
PROBE_WINDOWS, PROBE_LENGTH = 4, 128  # the text runs once for each layer when they are ranked, so it is short


@dataclass(frozen=True)
class Recipe:
    quantization: str | None
    text: Path | None
    tokens: int  # that rounding is fitted to; distilling takes half as many more
    drop_layers: int


@dataclass(frozen=True)
class Corpus:
    rounding: Windows
    distilling: Windows
    held_out: Windows


def compress(blueprint: Blueprint, output: Path, recipe: Recipe, overwrite: bool, say: Callable[[str], None]) -> int:
    """Returns the size of the saved weights in bytes."""
    _check(blueprint, recipe)
    corpus = recipe.text and _read_corpus(recipe.text, blueprint, recipe.tokens, say)
    formats, origin = WeightFormats(blueprint.stored_dtype, recipe.quantization), blueprint.origin
    with progress_bar("Loading") as progress:
        loaded = replace(formats, quantization=None) if corpus else formats
        [stage] = blueprint.build([DeviceGroup.first()], Ops(), loaded, "float32", progress).stages
    weights = NamedTensors(blueprint.config, stage.tensors)
    del stage
    if corpus:
        teacher = weights
        if recipe.drop_layers:
            with progress_bar("Ranking layers") as progress:
                probes = corpus.rounding[:PROBE_WINDOWS, :PROBE_LENGTH]
                kept = layers_to_keep(weights, recipe.drop_layers, probes, progress)
            dropped = [str(layer) for layer in range(len(weights.config.layers)) if layer not in kept]
            say(f"Dropped layer{'s' * (len(dropped) > 1)} {', '.join(dropped)}.")
            origin = replace(origin, layers=tuple(origin.layers[i] if origin.layers else i for i in kept))
            weights = _distil(keep_layers(weights, kept), teacher, corpus, say)
        if recipe.quantization:
            with progress_bar("Rounding") as progress:
                weights = round_calibrated(weights, formats, corpus.rounding, progress)
            say(f"Rounded to {recipe.quantization} on {corpus.rounding.size:,} tokens.")
            weights = _distil(weights, teacher, corpus, say)
    saved.save(
        output,
        list(weights.tensors),
        weights.tensors.__getitem__,
        formats,
        origin,
        blueprint.files_to_save,
        overwrite=overwrite,
    )
    return sum(tensor.nbytes for tensor in weights.tensors.values())


def _check(blueprint: Blueprint, recipe: Recipe) -> None:
    layers = len(blueprint.config.layers)
    if recipe.text:
        blueprint.require_head("--calibrate")
    if not recipe.quantization and not recipe.drop_layers:
        raise OptionError("there is nothing to do; give --quantization, --drop-layers or both")
    if recipe.drop_layers and not recipe.text:
        raise OptionError("--drop-layers chooses the layers by a text; give one with --calibrate")
    if recipe.drop_layers >= layers:
        raise OptionError(f"--drop-layers is {recipe.drop_layers}, but the model has only {layers}; drop fewer")
    if recipe.text and blueprint.config.has_experts:
        raise OptionError(
            f"{blueprint.origin.model} is a mixture of experts, which cannot be calibrated or pruned yet; "
            "give --quantization alone"
        )
    if blueprint.quantized_as and not blueprint.quantization:
        raise OptionError(
            f"{blueprint.files.location} is already in {blueprint.quantized_as}, and a second rounding would add to "
            "its error; compress a model that is not quantized, such as an F16 file"
        )
    if blueprint.quantization:
        raise OptionError(
            f"{blueprint.folder} is already in {blueprint.quantization}; "
            f"compress its original, {blueprint.origin.model}"
        )


def _read_corpus(path: Path, blueprint: Blueprint, tokens: int, say: Callable[[str], None]) -> Corpus:
    length = min(WINDOW, blueprint.config.context_length)
    rounding = -(-tokens // length)
    distilling = -(-rounding // 2)
    windows = sampled_windows(read_text(path), Tokenizer(blueprint.folder), length, HELD_OUT + rounding + distilling)
    if len(windows) < 2 * HELD_OUT:
        raise OptionError(f"{path} has under {2 * HELD_OUT * length:,} tokens, too few to calibrate on; give more text")
    held_out, rest = windows[:HELD_OUT], windows[HELD_OUT:]
    if len(rest) < rounding:
        say(f"{path} gives only {rest.size:,} of the {tokens:,} tokens wanted; a longer text would calibrate better.")
    # Distilling learns most from text that the rounding was not fitted to; they overlap only if the text is short.
    return Corpus(rest[:rounding], rest[-distilling:], held_out)


def _distil(student: NamedTensors, teacher: NamedTensors, corpus: Corpus, say: Callable[[str], None]) -> NamedTensors:
    from pallasite.model.training.distilling import distil  # optax is slow to import

    with progress_bar("Distilling") as progress:
        student, before, after = distil(student, teacher, corpus.distilling, corpus.held_out, progress)
    change = f"fell from {before:.4f} to {after:.4f}" if after < before else f"did not fall from {before:.4f}; undone"
    say(f"Distilled on {corpus.distilling.size:,} tokens: KL divergence on held-out text {change}.")
    return student
