"""Mamba-2's kernels against the reference, which the family's tests hold to transformers."""

import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.cpu_kernels import library
from pallasite.model.ops import gpu
from pallasite.model.ops.checks.mamba import mamba_error
from pallasite.model.ops.cpu import CpuOps
from pallasite.model.ops.mamba_types import MambaSpec

ODD = MambaSpec(heads=6, head_size=75, groups=2, state_size=11, least_step=0.3, most_step=1.5)
GRANITE = MambaSpec(heads=2, head_size=64, groups=1, state_size=128)
SPECS = [ODD, pytest.param(GRANITE, marks=pytest.mark.slow)]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_native_kernel_matches_the_reference(name, spec):
    assert mamba_error(CpuOps(library=library.load(name, 2)), spec) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS)
def test_triton_kernel_matches_the_reference(spec):
    assert mamba_error(gpu.interpreted("float32"), spec) < 1e-5
