from dataclasses import replace

import jax
import pytest

from pallasite.model.formats.weight_format import FORMATS
from pallasite.model.ops import gpu
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.checks.attention import attention_error
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.products import linear_error
from pallasite.model.ops.gpu import GpuOps
from pallasite.model.ops.reference import Activation
from pallasite.pallas_kernels.tiles import BYTES, FLOATS, NIBBLES, AttentionTile, MatmulRule, MatmulTile

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Mosaic's interpreter needs JAX 0.12.1")


@pytest.fixture
def ops() -> GpuOps:
    """Mosaic alone, with rings so short that small inputs wrap around them. The interpreter raises on a race."""
    ops = gpu.interpreted("bfloat16", "mosaic")
    matmul = MatmulRule("mosaic", FLOATS + BYTES + NIBBLES, 8, MatmulTile(8, 64, 128, 2, blocks=2))
    return replace(
        ops, generation=replace(ops.generation, matmul=(matmul,), decode=(("mosaic", AttentionTile(64, 2, blocks=4)),))
    )


@pytest.mark.parametrize(
    ("format", "shape", "activation"),
    [
        ("bfloat16", (64, 384), None),
        ("int8", (64, 768), None),
        ("fp8", (128, 128), Activation("silu", gated=True)),
        ("int4", (64, 384), None),
    ],
)
def test_linear_matches_the_reference(
    ops: GpuOps, format: str, shape: tuple[int, int], activation: Activation | None
) -> None:
    assert linear_error(ops, FORMATS[format], 4, shape, activation, biased=True) < TOLERANCES["bfloat16"]


def test_decode_matches_the_reference(ops: GpuOps) -> None:
    spec = AttentionSpec(3, 1, 64, 0.125, window=300, soft_cap=2.0)
    assert attention_error(ops, spec, "bfloat16", [(400, 1)], 2, with_sinks=True) < TOLERANCES["bfloat16"]
