// The loop for one row on AMD's processors with AVX2. A Zen 3 follows four streams by itself a fifth faster than the
// Prefetcher can fetch. So a task takes a panel from each quarter of the matrix, and goes through the four together.
#pragma once

#include "matmul_loop.h"

namespace pallasite {

#if defined(PALLASITE_AVX2)
constexpr bool kHasStreams = true;
#else
constexpr bool kHasStreams = false;
#endif
constexpr int kStreams = 4;

// With fewer panels, threads would wait for each other's last task.
static inline bool reads_in_streams(int64_t rows, const PackedMatrix& weights) {
  constexpr int kFewestTasksOfThread = 4;
  const bool is_large = weights.outputs >= kFewestTasksOfThread * thread_count() * kStreams * kPanel;
  return kHasStreams && kIsAmd && rows == 1 && is_large;
}

// A kernel's `multiply_streams` gets these as zeros, and must leave the bits that its `multiply` would.
using StreamSums = float[kStreams][kPanel];
using StreamPanels = Panel[kStreams];

// Of the formats that a Scheme describes, only some have a kernel for streams. In matmul_scaled.cc.
bool has_scaled_streams(const PackedMatrix& weights);

// For a kernel that is slow to reach its next loads, or that jumps between scales and codes.
template <int Bytes>
INLINE void fetch_ahead(const Panel& panel, int64_t step, int64_t bytes_per_step = Bytes) {
  constexpr int kLead = 512;
  const char* first = afresh(panel.codes + step * bytes_per_step);  // or GCC would keep a register for each line
  UNROLLED_FOR (int at = 0; at < Bytes; at += kCacheLine) __builtin_prefetch(first + kLead + at, 0, kIntoL1);
}

template <class Kernel>
void multiply_in_streams(const float* x, int64_t /*one row*/, const PackedMatrix& weights, const Results& results) {
  using Group = typename Kernel::Group;
  const int64_t groups = Kernel::groups_in(weights.inputs);
  static thread_local Scratch<Group> scratch;
  Group* prepared = scratch.take(groups);
  Kernel::prepare(x, weights.inputs, weights.scheme, prepared, 1);

  // A gate's streams come before the streams that it multiplies.
  const int64_t columns = divide_up(weights.outputs, kPanel) / results.halves();
  const int streams_in_half = kStreams / results.halves();
  const int64_t tasks = divide_up(columns, streams_in_half);
  parallel_for(tasks, [&](int64_t task) {
    int64_t indices[kStreams];
    StreamPanels panels;
    bool has_ended[kStreams];
    UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
      const int half = stream >= streams_in_half;
      const int64_t column = task + (stream - half * streams_in_half) * tasks;
      has_ended[stream] = column >= columns;  // it then repeats another's panel
      indices[stream] = half * columns + (has_ended[stream] ? task : column);
      panels[stream] = panel_of(weights, indices[stream]);
    }
    alignas(kCacheLine) StreamSums sums = {};
    Kernel::multiply_streams(prepared, groups, panels, sums);
    for (int stream = 0; stream < kStreams; stream++) {
      if (!has_ended[stream]) PanelOutputs(weights, results, indices[stream]).store(sums[stream], 0, 1);
    }
  });
}

// As `matmul_with`, for a kernel that also has `multiply_streams`.
template <class Kernel>
void streamed_matmul_with(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  if constexpr (kHasStreams) {
    if (reads_in_streams(rows, weights)) return multiply_in_streams<Kernel>(x, rows, weights, results);
  }
  matmul_with<Kernel>(x, rows, weights, results);
}

}  // namespace pallasite
