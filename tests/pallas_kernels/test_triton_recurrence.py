"""The kernels of recurrent mixers, interpreted, against the reference."""

import pytest

from pallasite.model.ops import gpu
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.recurrence import convolution_error, delta_rule_error
from pallasite.model.ops.state_types import DeltaRuleSpec


def test_convolution_matches_the_reference():
    ops = gpu.interpreted("bfloat16")
    assert convolution_error(ops) < TOLERANCES["float32"]
    assert convolution_error(ops, channels=256, taps=3, bias=True, silu=False) < TOLERANCES["float32"]


@pytest.mark.parametrize(
    ("dtype", "spec"),
    [
        ("float32", DeltaRuleSpec(2, 6, 21, 70, eps=1e-3)),
        pytest.param("bfloat16", DeltaRuleSpec(1, 2, 128, 128, eps=1e-6), marks=pytest.mark.slow),
    ],
)
def test_delta_rule_matches_the_reference(dtype, spec):
    assert delta_rule_error(gpu.interpreted(dtype), spec) < TOLERANCES[dtype]
