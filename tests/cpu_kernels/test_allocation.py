"""Which parts of a pool's arrays ask Linux for huge pages."""

import re
from pathlib import Path

import pytest
from builds import EVERY_BUILD

from pallasite.model.ops.attention_types import KVShape

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")

MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", re.MULTILINE | re.DOTALL)
BYTES = 1 << 28  # so large that the array gets a mapping of its own, with no advice left from another


def asks_for_huge_pages(array, offset):
    address = array.unsafe_buffer_pointer() + offset
    mappings = MAPPING.findall(Path("/proc/self/smaps").read_text())
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
    return "hg" in flags.split()


def test_a_cache_begins_on_small_pages_and_goes_on_in_huge_ones():
    ops = EVERY_BUILD["portable"]
    pages = ops.new_pages(BYTES // (ops.page_size * 8 * 64 * 4), KVShape(8, 64), "float32")
    for array in (pages.keys, pages.values):
        assert [asks_for_huge_pages(array, offset) for offset in (0, 1 << 20, 4 << 20)] == [False, False, True]


def test_room_that_is_written_here_and_there_keeps_small_pages():
    array = EVERY_BUILD["portable"].allocate((BYTES,), "uint8")
    assert not asks_for_huge_pages(array, BYTES // 2)
