"""A build that is unproven checks itself at start-up, and gives way to the next if it is wrong."""

from unittest import mock

import jax
import pytest
from builds import EVERY_BUILD, allowed_to_round

from pallasite.cpu_kernels import library
from pallasite.model.ops.checks import receipts
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.cpu import attention, choice, products

FASTEST, *SLOWER = [*library.gainful_instruction_sets(), "portable"]


@pytest.fixture
def fastest_is_unproven(monkeypatch, tmp_path):
    if not SLOWER:
        pytest.skip("this processor runs only the portable build")
    monkeypatch.setattr(choice, "UNPROVEN_BUILDS", (FASTEST,))
    monkeypatch.setattr(receipts, "_cache_folder", lambda: tmp_path)
    monkeypatch.setattr(choice, "_failure", choice._failure.__wrapped__)  # as if each call were a new process


@pytest.mark.parametrize("build", EVERY_BUILD)
def test_every_build_passes_with_room_to_spare(build):
    assert choice.largest_error(allowed_to_round(build)) < 0.75 * TOLERANCES["bfloat16"]


def test_a_build_that_passes_is_checked_once(fastest_is_unproven):
    with mock.patch.object(choice, "largest_error", wraps=choice.largest_error) as checks, jax.debug_nans(True):
        assert choice.fastest_build() == choice.fastest_build() == (FASTEST, [])
    assert checks.call_count == 1


def wrong_linear(*arguments, right=products.linear):
    return right(*arguments).at[:, -40:].set(0)


def wrong_attention(library, qkv, rotation, pages, *rest, right=attention.attention):
    attended, written = right(library, qkv, rotation, pages, *rest)
    return attended, written._replace(keys=written.keys[::-1])


@pytest.mark.parametrize(
    ("module", "op", "wrong"), [(products, "linear", wrong_linear), (attention, "attention", wrong_attention)]
)
def test_a_wrong_build_gives_way_and_is_tried_again_next_time(fastest_is_unproven, module, op, wrong):
    with mock.patch.object(module, op, wrong):
        build, [reason] = choice.fastest_build()
    assert build == SLOWER[0] and f"The {FASTEST} kernels disagreed with the reference" in reason
    assert choice.fastest_build() == (FASTEST, [])
