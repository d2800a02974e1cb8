"""What follows from a format's fields, and what a matrix's type rules out."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from pallasite.cpu_kernels import library
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FLOAT32, FORMATS, FP8, INT4, INT8, WeightFormat
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.cpu import CpuOps, PlainCpuOps
from pallasite.model.ops.reference import Ops
from pallasite.model.partition import TensorAxes, TensorCut
from pallasite.model.weights import Loader, Name, WeightFormats
from pallasite.sharding.axes import Axis
from pallasite.sharding.mesh import DeviceGroup

NATIVE = CpuOps(library=library.load("portable", 2))
SUMMED = TensorAxes((Axis("width", 5),), Axis("mlp", 72), summed=True)
INT8_IN_GROUPS = WeightFormat("int8_g16", code_type="int8", scale_type="float16", group_size=16)  # no kernel has it


def shapes(matrix):
    return {name: (array.shape, array.dtype) for name, array in matrix.arrays.items()}


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_sizes_that_are_counted_from_a_format_are_those_of_real_matrices(format):
    shape = (2, 5, 72)
    real, abstract = quantize(random_matrix(shape, FLOAT32), format), Matrix.abstract(format, shape)
    assert shapes(real) == shapes(abstract)
    for ops in (Ops(), PlainCpuOps(), NATIVE):
        assert ops.packed_bytes(abstract) == ops.pack(real).nbytes


@pytest.mark.parametrize("format", [INT8, FP8, INT4], ids=str)
def test_codes_are_never_taken_for_weights(format):
    matrix = random_matrix((5, 72), format)
    for target in (FLOAT32, INT8):
        with pytest.raises(TypeError, match="holds codes"):
            quantize(matrix, target)
    with pytest.raises(TypeError, match="holds codes"):
        Matrix.of(matrix.codes)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_source_that_mixes_formats_is_loaded_with_no_second_rounding(quantization):
    stored = {"qkv": random_matrix((5, 72), INT4), "mlp_in": random_matrix((5, 72), FP8)}

    class Mixed:
        def read(self, name, outputs, inputs):
            return stored[name.block]

    load = Loader(Mixed(), NATIVE, WeightFormats("float32", quantization), DeviceGroup(tuple(jax.devices()[:1])))
    for block, matrix in stored.items():
        loaded = NATIVE.unpack(load(Name(block, 0), SUMMED))
        assert loaded.format == matrix.format
        assert [array.tobytes() for array in jax.tree.leaves(loaded)] == [a.tobytes() for a in jax.tree.leaves(matrix)]


def test_ops_refuse_a_matrix_in_a_layout_that_is_not_theirs():
    plain, x = random_matrix((5, 72), INT8), np.ones((1, 72), np.float32)
    with pytest.raises(TypeError, match="the matrix is plain"):
        NATIVE.linear(x, plain, RowBatch.of(1))
    with pytest.raises(TypeError, match="other ops packed"):
        Ops().linear(x, NATIVE.pack(plain), RowBatch.of(1))


def test_a_format_that_is_only_a_value_is_decoded_and_shared_out_by_its_fields():
    matrix = random_matrix((5, 72), INT8_IN_GROUPS)
    weights = (matrix.codes * matrix.scales.astype(np.float32).repeat(16, -1))[:, :72]
    cut = TensorCut.of(SUMMED, 2)
    shares = [cut.share(matrix, place) for place in range(2)]
    side_by_side = np.concatenate([share.dequantize("float32") for share in shares], -1)
    np.testing.assert_array_equal(side_by_side[:, :72], weights)
    jax.tree.map(np.testing.assert_array_equal, cut.join(shares), matrix)


def test_a_cut_through_a_group_repeats_its_scale():
    matrix = random_matrix((5, 72), replace(INT8_IN_GROUPS, group_size=128))
    cut = TensorCut.of(SUMMED, 2)
    joined = cut.join([cut.share(matrix, place) for place in range(2)])
    assert joined.format.group_size == 64
    np.testing.assert_array_equal(joined.dequantize("float32"), matrix.dequantize("float32"))
