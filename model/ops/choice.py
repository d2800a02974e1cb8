"""Which number types and which kernels serve a device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pallasite.cpu_kernels import library
from pallasite.cpu_kernels.builds import BFLOAT16_BUILDS, INTEGER_CACHE_BUILDS
from pallasite.model.errors import OptionError
from pallasite.model.ops import cards
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.cpu import CpuOps, PlainCpuOps
from pallasite.model.ops.cpu.choice import fastest_build, ops_on
from pallasite.model.ops.cpu.products import MOST_OUTPUTS_UNROUNDED
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.mixer_specs import MixerSpec
from pallasite.model.ops.reference import Ops

KERNELS_BY_PLATFORM = {"cpu": library.INSTRUCTION_SETS, "gpu": ("triton", "mosaic")}


class Types(NamedTuple):
    weights: str  # where they are not quantized
    activations: str
    cache: str


def choose_types(
    device: Any,
    stored: str,
    dtype: str,
    quantization: str | None,
    kv_cache_dtype: str,
    overflows_float16: bool = False,
    has_large_keys: bool = False,
) -> Types:
    weights = stored if dtype == "auto" else dtype
    if device.platform == "cpu":
        activations, half = "float32", "float16"  # a CPU widens either 16-bit type for free; float16 is the finer
    else:
        half = "float16" if weights == "float16" or (cards.lacks_bfloat16(device) and dtype == "auto") else "bfloat16"
        if dtype == "auto" and (quantization or weights != "float32"):
            weights = half
        activations = "float32" if overflows_float16 and dtype == "auto" and weights == "float16" else weights
    cache = "float32" if dtype == "float32" or (has_large_keys and device.platform == "cpu") else half
    return Types(weights, activations, cache if kv_cache_dtype == "auto" else kv_cache_dtype)


def choose_ops(
    device: Any, kernels: str, types: Types, specs: Sequence[MixerSpec], weight_formats: Sequence[str]
) -> tuple[Ops, list[str]]:
    """The ops, and a sentence for each kernel that should have served but cannot."""
    own = KERNELS_BY_PLATFORM.get(device.platform, ())
    if kernels not in ("auto", "xla", *own):
        choices = ", ".join(("auto", "xla", *own))
        raise OptionError(f"kernels={kernels!r} cannot run on this {device.platform.upper()}; choose from {choices}")
    cards.refuse_cuda_13_on_old_card(device)
    if kernels == "xla" or not own:
        return (PlainCpuOps if device.platform == "cpu" else Ops)(types.activations), []
    if device.platform == "gpu":
        from pallasite.model.ops import gpu  # Pallas is slow to import

        return gpu.choose(device, types.activations, kernels, specs, weight_formats, types.cache)
    try:
        build, reasons = fastest_build() if kernels == "auto" else (kernels, [])
        return ops_on(build, may_round_inputs=types.weights != "float32"), reasons
    except library.UnavailableError as error:
        if kernels != "auto":
            raise OptionError(f"kernels={kernels!r} cannot be used: {error}") from None
        return PlainCpuOps(), [f"Running on plain XLA, several times slower than on the native CPU kernels: {error}."]


def choose_cache(ops: Ops, types: Types, specs: Sequence[MixerSpec]) -> str:
    """`types.cache`, unless the kernels are much faster on another type of its size."""
    paged = [spec for spec in specs if isinstance(spec, AttentionSpec | LatentSpec)]
    if not isinstance(ops, CpuOps) or types.cache != "float16" or not paged:
        return types.cache
    build, panel_width = ops.library.instruction_set, ops.library.panel_width
    if build in INTEGER_CACHE_BUILDS and all(isinstance(spec, LatentSpec) for spec in paged):
        return "scaled_int16"
    heads = [spec for spec in paged if isinstance(spec, AttentionSpec) and spec.head_size % panel_width == 0]
    if heads != paged:  # the types below hold neither latents nor heads that end within a panel
        return types.cache
    is_wide = all(spec.heads * spec.head_size > MOST_OUTPUTS_UNROUNDED for spec in heads)
    if build in BFLOAT16_BUILDS and types.weights == "bfloat16" and is_wide:
        return "bfloat16"
    return "int16" if build in INTEGER_CACHE_BUILDS else types.cache
