"""The layout that the matmul kernels stream: the words of a few neighbouring outputs, side by side."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int, Shaped, UInt8

from pallasite.cpu_kernels.machine import usable_cores

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
ARENA_BYTES = 64 << 20
FEWEST_BYTES_A_THREAD = 1 << 20


class Arena:
    """Hands out aligned memory on huge pages, which load sooner and spare decoding a page walk every 4 KB."""

    def __init__(self) -> None:
        # Weak, because JAX's caches keep the ops that own an arena long after their model is gone.
        self._memory: Callable[[], np.ndarray | None] = lambda: None
        self._next = 0

    def take(self, shape: tuple[int, ...]) -> UInt8[np.ndarray, "..."]:
        size, memory = int(np.prod(shape)), self._memory()
        if memory is None or self._next + size > len(memory):
            mapping = mmap.mmap(-1, max(size, ARENA_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(mapping, np.uint8)
            self._memory, self._next = weakref.ref(memory), -memory.ctypes.data % HUGE_PAGE
        start = self._next
        self._next += size + -size % CACHE_LINE
        return memory[start : start + size].reshape(shape)


class Part(NamedTuple):
    """What each output has in one of a matrix's arrays."""

    dtype: Any
    items: int
    word: int  # bytes that a kernel loads in one lane

    @property
    def size(self) -> int:
        return self.items * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Layout:
    """A panel holds all parts of its outputs: memory is then read in order, and a step takes one array a matrix."""

    parts: Mapping[str, Part]  # the last starts on a cache line
    width: int

    @property
    def panel_bytes(self) -> int:
        return max(span.stop for span in self._spans.values())

    def start(self, name: str) -> int:
        """Where a part begins in its panel. One that is absent begins at zero."""
        return self._spans[name].start if name in self.parts else 0

    def pack(
        self,
        arrays: Mapping[str, Shaped[np.ndarray, "*experts outputs items"]],
        into: UInt8[np.ndarray, "*experts panels bytes"],
    ) -> None:
        *experts, outputs, _ = next(iter(arrays.values())).shape
        whole, left = divmod(outputs, self.width)
        for name, array in arrays.items():
            by_output = self._by_output(into, name)
            words = np.ascontiguousarray(array).view(by_output.dtype)
            first, rest = np.split(words, [whole * self.width], axis=-2)
            _copy_panels(by_output[..., :whole, :, :], first.reshape(*experts, whole, self.width, words.shape[-1]))
            if left:  # the rest of the last panel stays zero
                by_output[..., whole, :left, :] = rest

    def unpack(
        self, panels: UInt8[np.ndarray, "*experts panels bytes"], outputs: int
    ) -> dict[str, Shaped[np.ndarray, "*experts outputs items"]]:
        def array(name: str, part: Part) -> np.ndarray:
            words = self._by_output(panels, name).reshape(*panels.shape[:-2], -1, part.size // part.word)
            return np.ascontiguousarray(words[..., :outputs, :]).view(part.dtype)

        return {name: array(name, part) for name, part in self.parts.items()}

    def rows(
        self, panels: UInt8[Array, "panels bytes"], ids: Int[Array, "rows"]
    ) -> dict[str, Shaped[Array, "rows items"]]:
        def array(name: str, part: Part) -> Array:
            words, within = divmod(np.arange(part.size, dtype=np.int32), part.word)
            places = self._spans[name].start + (words * self.width + ids[:, None] % self.width) * part.word + within
            return panels[ids[:, None] // self.width, places].view(part.dtype)

        return {name: array(name, part) for name, part in self.parts.items()}

    def words(
        self, panels: UInt8[np.ndarray, "*experts panels bytes"], name: str
    ) -> Shaped[np.ndarray, "*experts panels words width"]:
        """A view of one part."""
        words = panels[..., self._spans[name]].view(f"u{self.parts[name].word}")
        return words.reshape(*panels.shape[:-1], -1, self.width)

    @property
    def _spans(self) -> dict[str, slice]:
        sizes = [part.size * self.width for part in self.parts.values()]
        starts = [0, *accumulate(sizes[:-1])]
        starts[-1] += -starts[-1] % CACHE_LINE
        return {name: slice(start, start + size) for name, start, size in zip(self.parts, starts, sizes, strict=True)}

    def _by_output(self, panels: np.ndarray, name: str) -> Shaped[np.ndarray, "*experts panels width words"]:
        return self.words(panels, name).swapaxes(-1, -2)


def _copy_panels(
    to: Shaped[np.ndarray, "*experts panels width words"], source: Shaped[np.ndarray, "*experts panels width words"]
) -> None:
    """This copy is most of a load's time, and NumPy lets threads share it."""
    most_threads = to.nbytes // FEWEST_BYTES_A_THREAD
    if most_threads < 2:
        np.copyto(to, source)
        return
    count = min(most_threads, usable_cores())
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(np.copyto, np.array_split(to, count, axis=-3), np.array_split(source, count, axis=-3)))
