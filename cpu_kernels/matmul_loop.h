// The loop over rows and panels that the kernels of all weight formats share.
#pragma once

#include "matmul.h"
#include "matmul_outputs.h"
#include "prefetcher.h"
#include "processor.h"
#include "threads.h"
#include "vector_math.h"

namespace pallasite {

// Of a block of prepared rows, for each of which the weights are read again. It stays in the L2 cache, which is larger
// on Zen 5 and on every processor with AMX.
static inline int64_t input_block_bytes() {
#if defined(PALLASITE_AMX)
  return 768 << 10;
#else
  return kIsZen5 ? 768 << 10 : 384 << 10;
#endif
}

constexpr int kMostRowsWaitingForMemory = 16;  // more wait for the multipliers

struct Panel {
  const char* scales;
  const uint8_t* zeros;
  const char *codes, *end;
  const Scheme* scheme;
  const float* levels;
};

inline Panel panel_of(const PackedMatrix& weights, int64_t index) {
  const char* start = weights.panel(index);
  return {start,
          reinterpret_cast<const uint8_t*>(start) + weights.scheme.zeros_at,
          start + weights.scheme.codes_at,
          weights.panel(index + 1),
          &weights.scheme,
          weights.levels};
}

// A kernel multiplies a tile of up to kRows rows, prepared as Groups, by one panel. This is what it inherits.
struct PanelKernel {
  static constexpr int kRowUnit = 1;       // tiles are filled in multiples of so many rows
  static constexpr bool kUnpacks = false;  // whether `open` goes through the panel, and advances the prefetcher

  static constexpr int kBytesAtOnce = 0;  // that it reads in one go, which must have been fetched by then

  static int64_t groups_in(int64_t inputs) { return divide_up(inputs, kGroup); }
  // How many groups' worth of weights a panel has. That sets the pace of the prefetcher.
  static float groups_of_weights(int64_t /*inputs*/, int64_t groups) { return groups; }

  // Fills one row's groups, which lie `stride` apart.
  template <class Group>
  static void prepare(const float* x, int64_t inputs, const Scheme& scheme, Group* to, int stride) {
    for (int64_t at = 0; at < inputs; at += kGroup, to += stride) to->fill(x + at, inputs - at, scheme);
  }

  // Called once for all the tiles that meet a panel, which get the result.
  static Panel open(Panel panel, int64_t /*groups*/, int /*tile_rows*/, Prefetcher&) { return panel; }
  static void close() {}
};

struct FloatGroup {
  float values[kGroup];

  INLINE void fill(const float* x, int64_t count, const Scheme&) {
    for (int at = 0; at < kGroup; at += kLanes) write(values + at, load_first(x + at, count - at));
  }
};

// Room for the one panel that a thread has unpacked.
template <class T>
T* unpacking_room(int64_t count) {
  static thread_local Scratch<char> scratch;
  return reinterpret_cast<T*>(scratch.take(count * sizeof(T)));
}

// The tiles of rows that meet each panel together.
struct RowBlock {
  int64_t first_task, first_tile, end_tile;
  int64_t passes;          // through each panel
  float share_of_a_group;  // in all the groups of those passes
};

template <class Kernel>
void matmul_with(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  using Group = typename Kernel::Group;
  const int64_t groups = Kernel::groups_in(weights.inputs), panels = divide_up(weights.outputs, kPanel);
  const int64_t tiles = divide_up(rows, Kernel::kRows), tile_rows = round_up(divide_up(rows, tiles), Kernel::kRowUnit);
  const auto rows_in = [&](int64_t tile) { return int(std::min(tile_rows, rows - tile * tile_rows)); };

  // Laid out as [tile, group, row], in the order that the kernels read. They may read a whole tile for its last rows.
  static thread_local Scratch<Group> scratch;
  Group* prepared = scratch.take(rows * groups + Kernel::kRows);
  parallel_rows(rows, weights.inputs, [&](int64_t row) {
    const int64_t tile = row / tile_rows;
    Group* to = prepared + tile * tile_rows * groups + row % tile_rows;
    Kernel::prepare(x + row * weights.inputs, weights.inputs, weights.scheme, to, rows_in(tile));
  });

  // A task is a block of tiles times a panel, or times a gate's panel and then the one that it multiplies.
  const int64_t blocks = std::min(tiles, divide_up(rows * groups * sizeof(Group), input_block_bytes()));
  const int64_t columns = panels / results.halves();
  const float groups_of_weights = Kernel::groups_of_weights(weights.inputs, groups);
  const auto block_at = [&](int64_t number) {
    const int64_t first_tile = tiles * number / blocks, end_tile = tiles * (number + 1) / blocks;
    const int64_t passes = end_tile - first_tile + Kernel::kUnpacks;
    return RowBlock{number * columns, first_tile, end_tile, passes, 1 / (groups_of_weights * passes)};
  };
  const RowBlock first_block = block_at(0);  // a decoding step has no other, and its tasks are too short for divisions
  const bool is_read_once = first_block.passes == 1 && rows <= kMostRowsWaitingForMemory;
  parallel_stretches(blocks * columns, [&](int64_t task, int64_t stretch_end) {
    const RowBlock block = task < columns ? first_block : block_at(task / columns);
    const int64_t column = task - block.first_task;
    // Past this thread's stretch lie weights that another thread has already read.
    const int64_t columns_left = std::min(stretch_end - task, columns - column);
    for (int64_t index = column; index < panels; index += columns) {
      const Panel stored = panel_of(weights, index);
      const int64_t bytes = stored.end - stored.scales;
      Prefetcher prefetcher(stored.codes + Prefetcher::lead() + Kernel::kBytesAtOnce + (block.passes > 1 ? bytes : 0),
                            weights.panel(index + columns_left), int64_t(bytes * block.share_of_a_group) + 1,
                            is_read_once);
      const Panel panel = Kernel::open(stored, groups, std::min(rows, tile_rows), prefetcher);
      const PanelOutputs outputs(weights, results, index);
      alignas(kCacheLine) float sums[Kernel::kRows * kPanel];
      for (int64_t tile = block.first_tile; tile < block.end_tile; tile++) {
        outputs.prefetch(tile * tile_rows, rows_in(tile));
        Kernel::multiply(prepared + tile * tile_rows * groups, rows_in(tile), groups, panel, prefetcher, sums);
        outputs.store(sums, tile * tile_rows, rows_in(tile));
      }
    }
    Kernel::close();
  });
}

using Matmul = void (*)(const float*, int64_t, const PackedMatrix&, const Results&);

// In matmul_floats.cc, matmul_integers.cc and matmul_scaled.cc.
void matmul_floats(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results);
void matmul_integers(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results);
void matmul_scaled_integers(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results);
void matmul_float_levels(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results);

}  // namespace pallasite
