"""`pallasite doctor`: what this machine has, and what Pallasite makes of it."""

import importlib.metadata
import platform
from typing import Annotated

import typer

from pallasite.cli.flags import SCHEDULING_OPTIONS, Only
from pallasite.model.errors import OptionError
from pallasite.runtime.config.options import EngineOptions

USED_OPTIONS = ("dtype", "quantization", "kv_cache_dtype", "kernels", "gpu_memory_utilization", "revision")
RETIRED_OPTIONS = (*SCHEDULING_OPTIONS, "max_model_len", "max_num_batched_tokens", "load_format")
PACKAGES = ("pallasite", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "tokenizers")


def doctor(
    model: Annotated[str | None, typer.Argument(help="Check the kernels at this model's sizes.")] = None,
    *,
    options: Annotated[EngineOptions, Only(*USED_OPTIONS, retired=RETIRED_OPTIONS)],
) -> None:
    """Show devices, versions, and which kernels are in use and why."""
    import jax

    from pallasite.model.checkpoints.loading import Blueprint
    from pallasite.model.ops.attention_types import AttentionSpec
    from pallasite.model.ops.choice import choose_cache, choose_ops, choose_types
    from pallasite.model.weights import WeightFormats
    from pallasite.runtime.execution import memory, placement

    if options.revision and not model:
        raise OptionError("--revision needs a model; name one, or leave it out")
    memory.claim_gpu_share(options.gpu_memory_utilization)
    device = jax.local_devices()[0]
    blueprint = Blueprint.find(model, options.revision, dummy=True) if model else None
    specs = blueprint.config.mixer_specs if blueprint else (AttentionSpec(32, 8, 128, 128**-0.5),)
    wanted = options.dtype, options.quantization, options.kv_cache_dtype
    if blueprint:
        types, formats = blueprint.choose_formats(device, *wanted)
    else:
        types = choose_types(device, "bfloat16", *wanted)
        formats = WeightFormats(types.weights, options.quantization)
    ops, problems = choose_ops(device, options.kernels, types, specs, formats.used)
    cache = choose_cache(ops, types, specs)
    if options.kernels != "auto":
        problems.insert(0, f"you asked for --kernels {options.kernels}")
    lines = [
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, version) for name in PACKAGES if (version := _version(name))),
        ("Devices", f"{jax.device_count()} x {device.device_kind}"),
        ("Free memory", f"{memory.free_host_bytes() / 2**30:.1f} GiB on the host"),
        ("Types", f"{' and '.join(formats.used)} weights, {types.activations} activations, {cache} cache"),
        ("Kernels", ops.describe()),
        *(("Why", reason) for reason in problems or [_usual_reason(device.platform)]),
    ]
    if advice := placement.unseen_gpu():
        lines.append(("GPU", advice))
    print("\n".join(f"{label:18}{text}" for label, text in lines))


def _usual_reason(device_platform: str) -> str:
    from pallasite.cpu_kernels import library

    if device_platform == "cpu":
        runnable = ", ".join(library.runnable_instruction_sets())
        return f"the fastest of the builds that this processor can run: {runnable}"
    if device_platform == "gpu":
        return "the fastest that matched the reference on this GPU"
    return "this device has no kernels"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
