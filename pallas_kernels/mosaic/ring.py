"""What the Mosaic kernels share: swizzled buffers, the launch, and overlap with the kernel before."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Shaped

from pallasite.pallas_kernels.tiles import Target

Ref = Any
# In registers: a matrix, one value for each of its rows, and one for each of its columns.
TILE, ROW, COLUMN = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)


def per_row(ref: Ref) -> Shaped[Array, "rows"]:
    return plgpu.load(ref, layout=ROW, optimized=False)


def spread(values: Shaped[Array, "rows"], shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), TILE)


def swizzled(shape: tuple[int, ...], dtype: Any, swizzle: int = 128) -> Any:
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def await_inputs(target: Target) -> None:
    """Up to here, a kernel may run beside the one before it. From here on, the next one may start beside this."""
    if target.overlap:
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: dict[str, int],
    out: Any,
    scratch: list[Any],
    interpret: bool,
    **threads: Any,
) -> Callable[..., Any]:
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        **threads,
    )
