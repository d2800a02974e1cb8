// The loop over rows and panels that the kernels of all weight formats share.
#pragma once

#include "matmul.h"
#include "processor.h"
#include "threads.h"
#include "vector_math.h"

namespace pallasite {

// A block of prepared rows stays in the L2 cache, which is larger on every processor with AMX.
#if defined(PALLASITE_AMX)
constexpr int64_t kInputBlockBytes = 768 << 10;
#else
constexpr int64_t kInputBlockBytes = 384 << 10;
#endif

// Fetches the weights that come next, a little for each group, so that memory never rests while tiles compute.
// On most processors it walks each window of addresses as several streams at once.
class Prefetcher {
 public:
  // How far it runs ahead of the reader.
  static uintptr_t lead() { return kPrefersOneStream ? kLeadOfOneStream : kWindow; }

  Prefetcher(const char* from, const char* end, int64_t bytes_per_group)
      : next_(uintptr_t(from) / kBurst * kBurst),
        due_(next_),
        end_(round_up(uintptr_t(end), kWindow)),
        step_(bytes_per_group) {}

  // For a kernel that goes through each group in several passes.
  uintptr_t step_of(int passes) const { return divide_up(step_, passes); }

  INLINE void advance() { advance(step_); }
  INLINE void advance(uintptr_t step) {
    for (due_ = std::min(due_ + step, end_); next_ < due_; next_ += kBurst) {
      if (kPrefersOneStream)
        fetch_burst<kCacheLine>(next_);
      else
        fetch_burst<kWindow / kStreams>(next_ / kWindow * kWindow + next_ % kWindow / kStreams);
    }
  }

 private:
  static constexpr uintptr_t kWindow = 32 << 10, kStreams = 8, kBurst = kStreams * kCacheLine;
  static constexpr uintptr_t kLeadOfOneStream = 6 << 10;

  template <uintptr_t Stride>
  static INLINE void fetch_burst(uintptr_t first) {
    UNROLLED_FOR (uintptr_t line = 0; line < kStreams; line++)
      __builtin_prefetch(reinterpret_cast<const char*>(first + line * Stride));
  }

  uintptr_t next_, due_, end_, step_;
};

struct Panel {
  const char* scales;
  const uint8_t* zeros;
  const char *codes, *end;
  const Scheme* scheme;
  const float* levels;
};

// A kernel multiplies a tile of up to kRows rows, prepared as Groups, by one panel. This is what it inherits.
struct PanelKernel {
  static constexpr int kRowUnit = 1;       // tiles are filled in multiples of so many rows
  static constexpr bool kUnpacks = false;  // whether `open` goes through the panel, and advances the prefetcher

  static int64_t groups_in(int64_t inputs) { return divide_up(inputs, kGroup); }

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

// A prompt's outputs outgrow the caches, and a store that misses holds up all that follows it.
INLINE void prefetch_outputs(const float* y, int rows, int64_t stride) {
  for (int row = 0; row < rows; row++) {
    for (int at = 0; at < kPanel; at += kCacheLine / sizeof(float)) __builtin_prefetch(y + row * stride + at, 1);
  }
}

inline void store_outputs(const float* sums, int rows, int64_t panel, const PackedMatrix& weights, const float* bias,
                          float* y) {
  constexpr int kRowsAhead = 6;
  const float* scales = reinterpret_cast<const float*>(weights.panels + panel * weights.panel_bytes);
  const bool scaled = weights.format == WeightFormat::kInt8 || weights.format == WeightFormat::kFp8;
  const int64_t outputs = weights.outputs;  // or it is read again after every store
  const int64_t first = panel * kPanel, count = outputs - first;
  Floats scale[2], shift[2];
  UNROLLED_FOR (int side = 0; side < 2; side++) {
    scale[side] = scaled ? load(scales + side * kLanes) : splat(1.f);
    if (weights.format == WeightFormat::kFp8) scale[side] *= kFp8Scale;
    shift[side] = bias ? load_first(bias + first + side * kLanes, count - side * kLanes) : Floats{};
  }
  const auto store_rows = [&](auto store) {
    float* to = y + first;
    for (int row = 0; row < rows; row++, to += outputs, sums += kPanel) {
      // Rows often share a cache set, and have then pushed each other out of the first level since their prefetch.
      if (row + kRowsAhead < rows) prefetch_outputs(to + kRowsAhead * outputs, 1, outputs);
      UNROLLED_FOR (int side = 0; side < 2; side++)
        store(to, side * kLanes, fma(load(sums + side * kLanes), scale[side], shift[side]));
    }
  };
  if (count >= kPanel) return store_rows([](float* to, int at, Floats x) { write(to + at, x); });
  store_rows([&](float* to, int at, Floats x) { store_first(to + at, x, count - at); });
}

template <class Kernel>
void matmul_with(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y) {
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

  const int64_t blocks = std::min(tiles, divide_up(rows * groups * sizeof(Group), kInputBlockBytes));
  const int64_t panel_bytes = weights.panel_bytes, bytes_per_group = divide_up(panel_bytes, groups);
  parallel_for(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, index = task % panels;
    const int64_t first_tile = tiles * block / blocks, end_tile = tiles * (block + 1) / blocks,
                  passes = end_tile - first_tile + Kernel::kUnpacks;
    const char* start = weights.panels + index * panel_bytes;
    const Panel stored{start,
                       reinterpret_cast<const uint8_t*>(start) + weights.scheme.zeros_at,
                       start + weights.scheme.codes_at,
                       start + panel_bytes,
                       &weights.scheme,
                       weights.levels};
    // Past this thread's stretch lie weights that another thread has already read.
    const char* end = start + (stretch_end(task, blocks * panels) - task) * panel_bytes;
    Prefetcher prefetcher(stored.codes + Prefetcher::lead() + (passes > 1 ? panel_bytes : 0), end,
                          bytes_per_group / passes);
    const Panel panel = Kernel::open(stored, groups, std::min(rows, tile_rows), prefetcher);
    alignas(kCacheLine) float sums[Kernel::kRows * kPanel];
    for (int64_t tile = first_tile; tile < end_tile; tile++) {
      prefetch_outputs(y + tile * tile_rows * weights.outputs + index * kPanel, rows_in(tile), weights.outputs);
      Kernel::multiply(prepared + tile * tile_rows * groups, rows_in(tile), groups, panel, prefetcher, sums);
      store_outputs(sums, rows_in(tile), index, weights, bias, y + tile * tile_rows * weights.outputs);
    }
    Kernel::close();
  });
}

using Matmul = void (*)(const float*, int64_t, const PackedMatrix&, const float*, float*);

// In matmul_floats.cc, matmul_integers.cc and matmul_scaled.cc.
void matmul_floats(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);
void matmul_integers(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);
void matmul_scaled_integers(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);
void matmul_scaled_floats(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);

}  // namespace pallasite
