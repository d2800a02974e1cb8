"""Choosing the ops for a GPU. No kernel is trusted until it has matched the reference on that GPU."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from pallasite import pallas_kernels
from pallasite.model import formats as formats_package
from pallasite.model import ops as ops_package
from pallasite.model.formats.catalog import format_named
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.cards import Capability, cuda_capability
from pallasite.model.ops.checks.attention import attention_error
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.latent_attention import latent_attention_error
from pallasite.model.ops.checks.mamba import mamba_error
from pallasite.model.ops.checks.products import experts_error, linear_error
from pallasite.model.ops.checks.receipts import Receipt
from pallasite.model.ops.checks.recurrence import convolution_error, delta_rule_error
from pallasite.model.ops.checks.rowwise import norm_error
from pallasite.model.ops.gpu.attention import TOKENS_ATTENDING_ALONE
from pallasite.model.ops.gpu.ops import GpuOps
from pallasite.model.ops.gpu.plain import PlainGpuOps
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.mamba_types import MambaSpec
from pallasite.model.ops.mixer_specs import MixerSpec
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.ops.state_types import ConvolutionSpec, DeltaRuleSpec
from pallasite.pallas_kernels.tiles import HOPPER, generation_of
from pallasite.pallas_kernels.weight_layout import tile_code_type

BACKENDS = ("auto", "triton", "mosaic")
MOSAIC_NEEDS_JAX = (0, 11, 2)

Trial = Callable[[GpuOps], float]  # runs some kernels, and gives their error

warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")  # our bound on JAX's version covers it


def choose(
    device: jax.Device,
    dtype: str,
    backend: str = "auto",
    specs: Sequence[MixerSpec] = (),
    weight_formats: Sequence[str] = (),
    cache_dtype: str | None = None,
) -> tuple[Ops, list[str]]:
    """The fastest ops that work on this GPU, and a sentence for each kernel that was passed over."""
    ops, reasons = for_capability(cuda_capability(device), dtype, backend), []
    if not isinstance(ops, GpuOps):
        return ops, _reasons_for_plain_xla(device, dtype)
    ops = ops.with_cores(getattr(device, "core_count", ops.generation.target.cores))
    if backend == "mosaic" and "mosaic" not in ops.matmul_backends:
        reasons.append("The Mosaic kernels need a Hopper GPU and JAX 0.11.2 or newer, so Triton serves.")
    question = (specs, weight_formats, cache_dtype or dtype)
    receipt = _receipt(ops, device, question)
    if receipt.exists():
        return ops, reasons
    ops, failures = checked(ops, device, *question)
    if not failures:  # a failure may be a passing one, such as a lack of memory
        receipt.write()
    return ops, reasons + failures


def _reasons_for_plain_xla(device: jax.Device, dtype: str) -> list[str]:
    if cuda_capability(device) is None:
        return [f"The GPU kernels are for NVIDIA's cards, so plain XLA serves {device.device_kind}, which is untested."]
    reasons = [f"{device.device_kind} is older than the GPU kernels allow (sm_80), so plain XLA serves."]
    if dtype == "bfloat16":
        reasons.append(f"{device.device_kind} has no bfloat16 arithmetic; leave dtype out to compute in float16.")
    return reasons


def for_capability(capability: Capability | None, dtype: str, backend: str = "auto") -> Ops:
    """The ops for a compute capability such as (9, 0), unchecked: the GPU need not be there."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown GPU back end {backend!r}; choose one of {', '.join(BACKENDS)}")
    generation = generation_of(capability) if capability else None
    if generation is None:
        return PlainGpuOps(dtype)
    mosaic = generation is HOPPER and backend != "triton" and jax.__version_info__ >= MOSAIC_NEEDS_JAX
    backends = ("mosaic", "triton") if mosaic else ("triton",)
    return GpuOps(dtype, generation.preferring(backend), backends, backends)


def interpreted(dtype: str, backend: str = "triton") -> GpuOps:
    """Hopper's kernels in interpret mode, which runs on a CPU. Mosaic's need JAX 0.12."""
    ops = for_capability((9, 0), dtype, backend)
    assert isinstance(ops, GpuOps)
    return replace(ops, interpret=True)


def checked(
    ops: GpuOps, device: jax.Device, specs: Sequence[MixerSpec], weight_formats: Sequence[str], cache_dtype: str
) -> tuple[GpuOps, list[str]]:
    """Drop back ends, Mosaic first, until what is left matches the reference."""
    reasons = []
    while ops.matmul_backends and (problem := failure(ops, device, _matmul_trials(ops, weight_formats))):
        reasons.append(explain("matmul", ops.matmul_backends, problem))
        ops = replace(ops, matmul_backends=ops.matmul_backends[1:])
    while ops.attention_backends and (problem := failure(ops, device, _mixer_trials(specs, cache_dtype))):
        reasons.append(explain("attention", ops.attention_backends, problem))
        ops = replace(ops, attention_backends=ops.attention_backends[1:])
    return ops, reasons


def _receipt(ops: GpuOps, device: jax.Device, question: object) -> Receipt:
    """For this very check, on this card and software."""
    packages = (pallas_kernels, formats_package, ops_package)
    code = (source for package in packages for source in sorted(Path(package.__path__[0]).rglob("*.py")))
    return Receipt((ops, question, device.device_kind, device.client.platform_version), code)


def _matmul_trials(ops: GpuOps, format_names: Sequence[str]) -> list[Trial]:
    """For each format, a product for every tile of the table."""
    trials: list[Trial] = [norm_error]
    for name in dict.fromkeys(format_names):
        format = format_named(name)
        row_limits = {rule.most_rows for rule in ops.generation.matmul if tile_code_type(format) in rule.code_types}
        row_counts = [1, *(2 * limit for limit in row_limits if limit <= 1024)]
        linear = partial(linear_error, format=format, shape=(256, 1024))
        trials.append(partial(linear, rows=1))
        trials += [partial(linear, rows=rows, activation=Activation("silu", gated=True)) for rows in row_counts]
        trials.append(partial(experts_error, format=format, sizes=(3, 0, 1), shape=(64, 256)))
    return trials


def _mixer_trials(specs: Sequence[MixerSpec], cache_dtype: str) -> list[Trial]:
    trials = _attention_trials([spec for spec in specs if isinstance(spec, AttentionSpec)], cache_dtype)
    for spec in specs:
        if isinstance(spec, LatentSpec):  # a small bucket splits its contexts, and a large one does not
            attend = partial(latent_attention_error, spec=spec, cache_dtype=cache_dtype, runs=((130, 1), (50, 3)))
            trials += [partial(attend, tokens=4), partial(attend, tokens=256)]
        if isinstance(spec, MambaSpec):
            trials.append(partial(mamba_error, spec=spec))
        if isinstance(spec, DeltaRuleSpec):
            trials.append(partial(delta_rule_error, spec=spec))
        if isinstance(spec, ConvolutionSpec):
            trials.append(partial(convolution_error, channels=spec.channels, taps=spec.taps, bias=True))
    return trials


def _attention_trials(specs: Sequence[AttentionSpec], cache_dtype: str) -> list[Trial]:
    """One batch that takes every kernel: a split decode, and a prefill across a page's edge."""
    batch = partial(
        attention_error, cache_dtype=cache_dtype, runs=((130, 1), (50, 20)), tokens=2 * TOKENS_ATTENDING_ALONE
    )
    alone = partial(attention_error, cache_dtype=cache_dtype, runs=((130, 1),), tokens=1)
    trials: list[Trial] = [partial(trial, spec=spec) for spec in dict.fromkeys(specs) for trial in (batch, alone)]
    # A spec does not say whether its layer has sinks or partial rotary, so the first is tried with both.
    return trials + [partial(batch, spec=spec, rotary_share=0.5, with_sinks=True) for spec in specs[:1]]


def failure(ops: GpuOps, device: jax.Device | None, trials: Sequence[Trial]) -> str | None:
    """What went wrong in the first trial that fails."""

    def run(trial: Trial) -> str | None:
        try:
            with jax.default_device(device):
                error = trial(ops)
        except Exception as problem:  # each compiler has errors of its own
            return f"failed to compile or run ({type(problem).__name__}: {' '.join(str(problem).split())[:200]})"
        return f"disagreed with the reference (relative error {error:.2g})" if error > TOLERANCES[ops.dtype] else None

    # Most of the time goes to compilers, which release the GIL. The interpreters keep global state.
    with ThreadPoolExecutor(1 if ops.interpret else 8) as pool:
        return next(filter(None, pool.map(run, trials)), None)


def explain(op: str, backends: tuple[str, ...], problem: str) -> str:
    successor = backends[1].capitalize() if backends[1:] else "plain XLA"
    return f"With {backends[0].capitalize()}, the {op} kernel {problem}, so {successor} serves instead."
