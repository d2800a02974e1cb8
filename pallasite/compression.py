"""From a model to a smaller saved one: prune, distil, round, and distil again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError
from pallasite.model.ops.reference import Ops
from pallasite.model.training.calibration import round_calibrated
from pallasite.model.training.named_tensors import NamedTensors, Windows, divergences
from pallasite.model.training.narrow_config import narrow_config_file
from pallasite.model.training.pruning import layers_to_keep
from pallasite.model.training.refitting import prune_and_refit
from pallasite.model.training.widths import Widths
from pallasite.model.weights import WeightFormats
from pallasite.progress import progress_bar
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sharding.mesh import DeviceGroup
from pallasite.text_file import read_corpus, sampled_windows

WINDOW = 256
HELD_OUT = 2  # windows that only judge whether distilling helped
PROBE_WINDOWS, PROBE_LENGTH = 4, 128  # the text runs once for each layer when they are ranked, so it is short


@dataclass(frozen=True)
class Recipe:
    quantization: str | None
    text: Path | None
    tokens: int  # that each matrix is fitted to; distilling end to end takes half as many more
    drop_layers: int
    widths: Widths

    @property
    def prunes(self) -> bool:
        return bool(self.drop_layers or self.widths)


@dataclass(frozen=True)
class Corpus:
    fitting: Windows
    distilling: Windows
    held_out: Windows


def compress(blueprint: Blueprint, output: Path, recipe: Recipe, overwrite: bool, say: Callable[[str], None]) -> int:
    """Returns the size of the saved weights in bytes."""
    _check(blueprint, recipe)
    narrow, files = recipe.widths.applied_to(blueprint.config), blueprint.files_to_save
    if recipe.widths:
        files["config.json"] = narrow_config_file(files["config.json"], recipe.widths)
    corpus = recipe.text and _read_corpus(recipe.text, blueprint, recipe.tokens, say)
    formats, origin = WeightFormats(blueprint.stored_dtype, recipe.quantization), blueprint.origin
    with progress_bar("Loading") as progress:
        loaded = replace(formats, quantization=None) if corpus else formats
        [stage] = blueprint.build([DeviceGroup.first()], Ops(), loaded, "float32", progress).stages
    weights = NamedTensors(blueprint.config, stage.tensors)
    del stage
    if corpus:
        teacher = weights
        if recipe.prunes:
            kept = _choose_layers(teacher, recipe.drop_layers, corpus, say)
            origin = replace(origin, layers=tuple(origin.layers[i] if origin.layers else i for i in kept))
            weights = _prune(teacher, kept, narrow, corpus, say)
        if recipe.quantization:
            with progress_bar("Rounding") as progress:
                weights = round_calibrated(weights, formats, corpus.fitting, progress)
            say(f"Rounded to {recipe.quantization} on {corpus.fitting.size:,} tokens.")
            weights = _distil(weights, teacher, corpus, say)
    saved.save(output, list(weights.tensors), weights.tensors.__getitem__, formats, origin, files, overwrite=overwrite)
    return sum(tensor.nbytes for tensor in weights.tensors.values())


def _check(blueprint: Blueprint, recipe: Recipe) -> None:
    layers = len(blueprint.config.layers)
    if recipe.text:
        blueprint.require_head("--calibrate")
    if not recipe.quantization and not recipe.prunes:
        raise OptionError("there is nothing to do; give --quantization, --drop-layers, --mlp-width or --heads")
    if recipe.prunes and not recipe.text:
        raise OptionError("pruning chooses what to remove by a text; give one with --calibrate")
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
    fitting = -(-tokens // length)
    distilling = -(-fitting // 2)
    windows = sampled_windows(read_corpus(path), Tokenizer(blueprint.folder), length, HELD_OUT + fitting + distilling)
    if len(windows) < 2 * HELD_OUT:
        raise OptionError(f"{path} has under {2 * HELD_OUT * length:,} tokens, too few to calibrate on; give more text")
    held_out, rest = windows[:HELD_OUT], windows[HELD_OUT:]
    if len(rest) < fitting:
        say(f"{path} gives only {rest.size:,} of the {tokens:,} tokens wanted; a longer text would calibrate better.")
    # Distilling learns most from text that the matrices were not fitted to; they overlap only if the text is short.
    return Corpus(rest[:fitting], rest[-distilling:], held_out)


def _choose_layers(weights: NamedTensors, drop: int, corpus: Corpus, say: Callable[[str], None]) -> list[int]:
    layers = list(range(len(weights.config.layers)))
    if not drop:
        return layers
    with progress_bar("Ranking layers") as progress:
        kept = layers_to_keep(weights, drop, corpus.fitting[:PROBE_WINDOWS, :PROBE_LENGTH], progress)
    say(f"Dropped layer{'s' * (drop > 1)} {', '.join(str(layer) for layer in layers if layer not in kept)}.")
    return kept


def _prune(
    teacher: NamedTensors, kept: list[int], narrow: ModelConfig, corpus: Corpus, say: Callable[[str], None]
) -> NamedTensors:
    with progress_bar("Pruning") as progress:
        cut, refitted = prune_and_refit(teacher, kept, narrow, corpus.fitting, progress)
    before, after = divergences(teacher, [cut, refitted], corpus.held_out)
    say(f"Pruned, and distilled matrix by matrix on {corpus.fitting.size:,} tokens: {_outcome(before, after)}.")
    return _distil(refitted if after < before else cut, teacher, corpus, say)


def _distil(student: NamedTensors, teacher: NamedTensors, corpus: Corpus, say: Callable[[str], None]) -> NamedTensors:
    from pallasite.model.training.distilling import distil  # optax is slow to import

    with progress_bar("Distilling") as progress:
        student, before, after = distil(student, teacher, corpus.distilling, corpus.held_out, progress)
    say(f"Distilled end to end on {corpus.distilling.size:,} tokens: {_outcome(before, after)}.")
    return student


def _outcome(before: float, after: float) -> str:
    change = f"fell from {before:.4f} to {after:.4f}" if after < before else f"did not fall from {before:.4f}; undone"
    return f"KL divergence on held-out text {change}"
