"""`pallasite eval`: perplexity on a text, and how far a compressed model strays from its original."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pallasite.cli.flags import SCHEDULING_OPTIONS, ModelArgument, Only
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.progress import progress_bar
from pallasite.runtime.config.options import EngineOptions

if TYPE_CHECKING:
    from pallasite.evaluation import Predictor, Quality
    from pallasite.model.checkpoints.loading import Blueprint

WINDOW = 512
USED_OPTIONS = (
    *("dtype", "quantization", "fp8_activations", "kv_cache_dtype", "kernels", "load_format", "revision"),
    *("max_model_len", "max_num_batched_tokens", "gpu_memory_utilization"),
)


def evaluate(
    model: ModelArgument,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score.", show_default=False)],
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to compare with. Default: the unquantized original.")
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="Score this many windows, from the start of the text.")] = 16,
    window_size: Annotated[
        int | None, typer.Option(min=4, help=f"Tokens in a window. Default: {WINDOW}, or the context if that is less.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    options: Annotated[EngineOptions, Only(*USED_OPTIONS, retired=SCHEDULING_OPTIONS)],
) -> None:
    """Measure perplexity, and what compression costs."""
    from pallasite import evaluation
    from pallasite.model.checkpoints.loading import Blueprint
    from pallasite.model.checkpoints.long_context import for_max_model_len
    from pallasite.runtime.execution import memory
    from pallasite.runtime.text.tokenizer import Tokenizer
    from pallasite.text_file import first_windows, read_corpus

    memory.claim_gpu_share(options.gpu_memory_utilization)
    content = read_corpus(text)
    blueprint = Blueprint.find(model, options.revision, dummy=options.load_format == "dummy")
    blueprint.require_head("eval")
    original = Blueprint.find(against) if against else _original_of(blueprint, options)
    contexts = [each.config.context_length for each in (blueprint, original) if each]
    context = min(*contexts, options.max_model_len or contexts[0])
    length = window_size or max(4, min(WINDOW, context))
    if length > context:
        raise OptionError(f"--window-size is {length:,}, but the context is {context:,}; lower it")
    blueprint, original = for_max_model_len(blueprint, length), original and for_max_model_len(original, length)
    ids = first_windows(content, Tokenizer(blueprint.folder), length, windows)
    if not len(ids):
        raise OptionError(f"{text} is shorter than one window of {length:,} tokens; add text, or lower --window-size")
    if original and (
        original.config.vocab_size != blueprint.config.vocab_size
        or first_windows(content, Tokenizer(original.folder), length, windows).tolist() != ids.tolist()
    ):
        raise OptionError(
            f"{model} and {original.files.location} have different tokens; name its original with --against"
        )
    plain = dataclasses.replace(options, quantization=None, fp8_activations=False, kv_cache_dtype="auto")
    predictors = _predictor(blueprint, options, length), _predictor(original, plain, length) if original else None
    with progress_bar("Scoring") as progress:
        quality = evaluation.evaluate(*predictors, ids, progress)
    print(json.dumps(dataclasses.asdict(quality)) if as_json else _report(quality, *ids.shape))


def _original_of(blueprint: "Blueprint", options: EngineOptions) -> "Blueprint | None":
    if not blueprint.quantization and not blueprint.origin.layers:
        return blueprint if options.quantization or options.kv_cache_dtype != "auto" else None
    try:
        return blueprint.find(blueprint.origin.model, blueprint.origin.revision)
    except CheckpointError as error:
        warnings.warn(f"there is no comparison, since {error}. Name the original with --against.", stacklevel=1)
        return None


def _predictor(blueprint: "Blueprint", options: EngineOptions, length: int) -> "Predictor":
    from pallasite.evaluation import Predictor
    from pallasite.runtime.startup import with_fp8_activations
    from pallasite.sharding.mesh import DeviceGroup

    with progress_bar("Loading") as progress:
        settings = options.dtype, options.quantization, options.kv_cache_dtype, options.kernels
        model = blueprint.load([DeviceGroup.first()], *settings, progress)
    if options.fp8_activations:
        model = with_fp8_activations(model)
    return Predictor(model, length, options.max_num_batched_tokens or WINDOW)


def _report(quality: "Quality", windows: int, length: int) -> str:
    lines = {
        "Scored": f"{quality.scored_tokens:,} tokens, the second halves of {windows} x {length:,}",
        "Weights": f"{quality.weight_bytes / 1e6:,.1f} MB",
        "Perplexity": f"{quality.perplexity:.3f}",
    }
    if quality.original_perplexity is not None:
        lines |= {
            "Original perplexity": f"{quality.original_perplexity:.3f}",
            "Perplexity ratio": f"{quality.perplexity_ratio:.4f}",
            "Mean KL divergence": f"{quality.mean_kl_divergence:.5f}",
            "Top-1 agreement": f"{quality.top1_agreement:.1%}",
        }
    return "\n".join(f"{label:21}{value}" for label, value in lines.items())
