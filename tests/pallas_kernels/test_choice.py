from types import SimpleNamespace
from typing import Any

import jax
import pytest

from pallasite.model.formats.weight_format import FORMATS, INT4
from pallasite.model.ops import gpu
from pallasite.model.ops.attention_types import AttentionSpec, KVShape
from pallasite.model.ops.checks import receipts
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.products import linear_error
from pallasite.model.ops.choice import choose_types
from pallasite.model.ops.gpu import choice
from pallasite.model.ops.gpu.attention import addressable
from pallasite.model.ops.reference import Ops
from pallasite.pallas_kernels.triton import cache, norm


def test_a_kernel_that_disagrees_gives_way_to_plain_xla(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(norm, "norm", lambda x, *_, **__: (x, x))
    ops, reasons = choice.checked(gpu.interpreted("float32"), jax.devices()[0], [], [], "float32")
    assert (ops.matmul_backends, ops.attention_backends) == ((), ("triton",))
    assert len(reasons) == 1 and "disagreed" in reasons[0] and "plain XLA serves" in reasons[0]
    assert linear_error(ops, INT4, 2, (8, 64)) < TOLERANCES["float32"]


def test_a_kernel_that_fails_to_compile_gives_way_to_plain_xla(monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(cache, "rotate_and_write", refuse)
    ops, reasons = choice.checked(
        gpu.interpreted("float32"), jax.devices()[0], [AttentionSpec(1, 1, 16, 1.0)], [], "float32"
    )
    assert (ops.matmul_backends, ops.attention_backends) == (("triton",), ())
    assert len(reasons) == 1 and "out of shared memory" in reasons[0]


def test_a_check_is_repeated_until_it_passes_and_then_only_for_another_card(tmp_path, monkeypatch) -> None:
    verdicts = [["it disagreed"], [], []]
    monkeypatch.setattr(choice, "checked", lambda ops, *_: (ops, verdicts.pop(0)))
    monkeypatch.setattr(receipts, "_cache_folder", lambda: tmp_path)
    client = SimpleNamespace(platform_version="cuda 13000")
    a100, a10 = (SimpleNamespace(compute_capability="8.0", device_kind=kind, client=client) for kind in ("A100", "A10"))
    assert [gpu.choose(a100, "bfloat16")[1] for _ in range(4)] == [["it disagreed"], [], [], []]
    assert len(verdicts) == 1
    gpu.choose(a10, "bfloat16")
    assert not verdicts


@pytest.mark.parametrize(
    ("cache_dtype", "gibibytes", "expected"), [("int8", 2, 2), ("fp8", 3, 2), ("int8", 5, 5), ("bfloat16", 3, 3)]
)
def test_a_pool_stops_short_of_offsets_that_overflow(cache_dtype: str, gibibytes: int, expected: int) -> None:
    page = Ops().new_pages(1, KVShape(1, 16), cache_dtype)
    assert addressable((gibibytes << 30) // page.keys.nbytes, page) * page.keys.nbytes == expected << 30


def test_a_model_that_overflows_float16_computes_in_float32_on_a_t4() -> None:
    t4 = SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="Tesla T4")
    assert choose_types(t4, "bfloat16", "auto", None, "auto") == ("float16", "float16", "float16")
    assert choose_types(t4, "bfloat16", "auto", None, "auto", True) == ("float16", "float32", "float16")


def test_a_t4_gets_plain_xla_and_is_told_why() -> None:
    t4: Any = SimpleNamespace(compute_capability="7.5", device_kind="Tesla T4")
    ops, [reason] = gpu.choose(t4, "float16")
    assert (ops.describe(), ops.dtype) == ("plain XLA", "float16") and "Tesla T4" in reason
    assert "no bfloat16 arithmetic; leave dtype out" in gpu.choose(t4, "bfloat16")[1][1]
    for format in ("float16", "int4"):
        assert linear_error(ops, FORMATS[format], 1, (70, 200), biased=True) < TOLERANCES["float16"]


def test_an_unknown_back_end_is_refused() -> None:
    with pytest.raises(ValueError, match="choose one of auto, triton, mosaic"):
        gpu.for_capability((9, 0), "bfloat16", "cutlass")
