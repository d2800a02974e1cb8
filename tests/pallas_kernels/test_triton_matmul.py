import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallasite.model.formats.weight_format import FORMATS
from pallasite.model.ops import gpu
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.products import experts_error, linear_error, random_matrix
from pallasite.model.ops.checks.rowwise import norm_error
from pallasite.model.ops.reference import Activation
from pallasite.pallas_kernels.conversions import float_to_fp8, fp8_to_float

pytestmark = pytest.mark.usefixtures("strays")

OPS = gpu.interpreted("float32")


@pytest.mark.parametrize(
    ("dtype", "format", "rows", "shape", "activation"),
    [
        ("float32", "float32", 1, (131, 72), None),
        ("float32", "int8", 4, (70, 1000), None),
        ("float32", "int4", 3, (70, 1000), None),
        ("float32", "int4", 256, (200, 72), Activation("gelu_tanh", gated=True)),
        ("float32", "int8", 2048, (70, 200), None),
        ("float16", "fp8", 32, (128, 256), Activation("gelu", gated=False)),
        ("bfloat16", "bfloat16", 16, (200, 576), Activation("silu", gated=True)),
    ],
)
def test_linear_matches_the_reference(
    dtype: str, format: str, rows: int, shape: tuple[int, int], activation: Activation | None
) -> None:
    assert (
        linear_error(gpu.interpreted(dtype), FORMATS[format], rows, shape, activation, biased=True) < TOLERANCES[dtype]
    )


@pytest.mark.parametrize(("format", "sizes"), [("float32", (0, 1, 0, 18)), ("int4", (70, 0, 3)), ("fp8", (2, 2, 0))])
def test_each_run_of_rows_meets_its_own_expert(format: str, sizes: tuple[int, ...]) -> None:
    assert experts_error(OPS, FORMATS[format], sizes, (70, 200)) < TOLERANCES["float32"]


@pytest.mark.parametrize("centered", [False, True])
def test_norm_matches_the_reference(centered: bool) -> None:
    assert norm_error(OPS, 72, centered) < TOLERANCES["float32"]


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_packed_weights_unpack_and_look_up_exactly(format: str) -> None:
    matrix, ids = random_matrix((9, 200), FORMATS[format]), np.array([8, 0, 3])
    packed = OPS.pack(matrix)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(OPS.unpack(packed)), matrix)
    expected = jax.jit(lambda plain: plain.dequantize(jnp.float32)[ids])(matrix)
    np.testing.assert_array_equal(jax.jit(OPS.lookup)(packed, ids), expected)


def test_fp8_by_integer_arithmetic_agrees_on_every_value_and_tie() -> None:
    codes = np.array([*range(127), *range(129, 255)], np.uint8)
    values = codes.view(jnp.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(fp8_to_float)(codes), values)
    probes = np.concatenate([values, (values[1:] + values[:-1]) / 2, values * np.float32(0.97)])
    np.testing.assert_array_equal(jax.jit(float_to_fp8)(probes), probes.astype(jnp.float8_e4m3fn).view(np.uint8))
