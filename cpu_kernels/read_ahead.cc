#include "read_ahead.h"

#include <algorithm>
#include <atomic>

#include "processor.h"
#include "simd.h"

namespace pallasite {
namespace {

constexpr uintptr_t kMostBytes = 512 << 10;  // for each thread; more could push the first out of its L2 cache
constexpr uintptr_t kLinesAtOnce = 24;       // between two looks for a job; fewer leave memory idle
constexpr int kTableBits = 14;

// Threads may race on one, and two matrices may share one. At worst that makes a wrong guess.
struct Span {
  std::atomic<uintptr_t> start{0}, part_bytes{0}, parts{0};

  void set(uintptr_t new_start, uintptr_t new_part_bytes, uintptr_t new_parts) {
    part_bytes.store(new_part_bytes, std::memory_order_relaxed);
    parts.store(new_parts, std::memory_order_relaxed);
    start.store(new_start, std::memory_order_release);
  }
};

Span successors[1 << kTableBits];  // by a hash of the address of the matrix before
std::atomic<Span*> successor_of_last{successors};
alignas(128) Span expected;

Span& successor_of(uint64_t start) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return successors[start * kGoldenRatio >> (64 - kTableBits)];
}

// On Zen 5, lines that are fetched as read once still wait in the L2 cache, and push less of a step's data out.
INLINE void fetch(uintptr_t address) {
  const void* line = reinterpret_cast<const void*>(address);
  kIsZen5 ? __builtin_prefetch(line, 0, kReadOnce) : prefetch(line);
}

}  // namespace

void matrix_was_read(const void* start, int64_t bytes, int parts) {
  Span& successor = successor_of(uintptr_t(start));
  expected.set(successor.start, successor.part_bytes, successor.parts);
  successor_of_last.exchange(&successor)->set(uintptr_t(start), bytes / parts, parts);
}

void ReadAhead::fetch_some() {
  if (const uintptr_t matrix = expected.start; matrix != matrix_) {
    matrix_ = matrix, parts_ = std::max<uintptr_t>(expected.parts, 1), part_bytes_ = expected.part_bytes;
    const uintptr_t stretch = part_bytes_ / threads_;
    next_ = matrix + stretch * thread_;
    end_ = next_ + std::min(stretch, kMostBytes / parts_);
  }
  if (next_ >= end_) return;
  for (uintptr_t line = 0; line < kLinesAtOnce / parts_; line++, next_ += kCacheLine) {
    for (uintptr_t part = 0; part < parts_; part++) fetch(next_ + part * part_bytes_);
  }
}

}  // namespace pallasite
