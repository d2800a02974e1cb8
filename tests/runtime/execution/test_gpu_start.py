"""What a user meets first on a GPU. A script stands in for nvidia-smi, and plain objects for JAX's devices."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from pallasite import OptionError
from pallasite.model.ops.choice import choose_ops, choose_types
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import gpu_memory, memory, placement

GIB = 2**30
CONTEXT = gpu_memory.CONTEXT_BYTES


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Given each card's free GiB of 40, puts a driver on the path, and lets JAX seem not to have started."""
    for name in ("CUDA_VISIBLE_DEVICES", *gpu_memory.FRACTION_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(memory.private_apis, "jax_has_started", lambda: False)
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)

    def install(*free, capability="8.0", version="580.65.06"):
        lines = [
            f"{number}, GPU-{number}abc, {capability}, {version}, 40960, {own if isinstance(own, str) else own * 1024}"
            for number, own in enumerate(free)
        ]
        script = tmp_path / "nvidia-smi"
        script.write_text("#!/bin/sh\n" + ("".join(f"echo '{line}'\n" for line in lines) or "exit 9\n"))
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    install()
    return install


def claimed_gibibytes(num_devices=1):
    memory.claim_gpu_share(0.9, num_devices)
    return 40 * float(os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION"))


def device(kind="NVIDIA A100", capability="8.0", software="cuda 13000", stats=None):
    client = SimpleNamespace(platform_version=f"PJRT C API\n{software}")
    own = {"device_kind": kind, "compute_capability": capability, "client": client, "memory_stats": lambda: stats}
    return SimpleNamespace(platform="gpu", local_hardware_id=0, **own)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("free", [(40,), (40, 1), ("[N/A]",), ()])
def test_the_whole_share_is_claimed_unless_the_driver_says_that_it_is_taken(driver, free):
    driver(*free)
    assert claimed_gibibytes() == 36


@pytest.mark.parametrize(("visible", "num_devices"), [("1", 1), ("GPU-1a,0", 1), ("0,1", 2)])
def test_beside_another_program_the_engine_takes_what_is_left_and_says_so(driver, monkeypatch, visible, num_devices):
    driver(40, 10)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.warns(UserWarning, match=r"30\.0 of GPU 1's 40\.0 GiB are already in use.*CUDA_VISIBLE_DEVICES"):
        assert claimed_gibibytes(num_devices) == pytest.approx(10 - CONTEXT / GIB)


def test_a_full_card_is_refused(driver):
    driver(1)
    with pytest.raises(OptionError, match=r"39\.0 of GPU 0's.*stop what holds it"):
        memory.claim_gpu_share(0.9)


def test_a_jax_that_started_beside_another_program_has_only_what_it_got(driver):
    stats = {"bytes_limit": 30 * GIB, "bytes_in_use": 2 * GIB, "pool_bytes": 9 * GIB}
    driver(0)
    assert memory.free_device_bytes(device(stats=stats), EngineOptions()) == 7 * GIB
    driver(30)  # it allocates as it goes, and nobody else is there
    assert memory.free_device_bytes(device(stats=stats), EngineOptions()) == 28 * GIB


def test_without_statistics_the_driver_is_asked_and_then_the_user(driver):
    with pytest.raises(OptionError, match="set kv_cache_memory_bytes"):
        memory.free_device_bytes(device(), EngineOptions())
    assert memory.free_device_bytes(device(), EngineOptions(kv_cache_memory_bytes=GIB)) > GIB
    driver(12)
    assert memory.free_device_bytes(device(), EngineOptions()) == 12 * GIB - CONTEXT


def ops_for(card, kernels="auto"):
    return choose_ops(card, kernels, choose_types(card, "bfloat16", "auto", None, "auto"), (), ())


@pytest.mark.parametrize("kind", ["Tesla T4", "Quadro RTX 6000"])
def test_a_bfloat16_checkpoint_runs_in_float16_on_any_turing_card(kind):
    assert ops_for(device(kind, "7.5"))[0].dtype == "float16"


def test_an_amd_card_gets_plain_xla_and_is_told_so():
    ops, [reason] = ops_for(device("AMD Instinct MI300X", "gfx942", "rocm 70000"))
    assert (ops.describe(), ops.dtype) == ("plain XLA", "bfloat16") and "for NVIDIA's cards" in reason


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_cuda_13_is_refused_on_a_card_that_it_dropped(kernels):
    with pytest.raises(OptionError, match=r"CUDA 13 cannot compile for a Tesla V100.*jax\[cuda12\]"):
        ops_for(device("Tesla V100", "7.0"), kernels)
    assert ops_for(device("Tesla V100", "7.0", "cuda 12090"), kernels)[0].dtype == "float16"


@pytest.mark.parametrize(
    ("capability", "version", "extra"),
    [("7.5", "580.1", "cuda13"), ("6.0", "580.1", "cuda12"), ("9.0", "550.1", "cuda12")],
)
def test_a_card_that_jax_does_not_see_is_told_the_extra_that_suits_it(driver, capability, version, extra):
    with mock.patch.object(jax, "default_backend", return_value="cpu"):
        assert placement.unseen_gpu() is None
        driver(40, capability=capability, version=version)
        assert f"jax[{extra}]" in placement.unseen_gpu()
