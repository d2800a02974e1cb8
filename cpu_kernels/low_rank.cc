#include "low_rank.h"

#include <vector>

#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

constexpr int kRowsAtOnce = 4;
constexpr int kSumsARow = kLanes >= 16 ? 4 : 2;  // only AVX-512 surely has the registers for sixteen sums
constexpr int kOutputsAtOnce = kSumsARow * kLanes;
constexpr int kBytesAhead = 4 * kCacheLine;  // how far each row of B is prefetched

// Rows with the same adapter and expert, which share one reading of the factors.
struct RowTile {
  int64_t slot, expert;
  int count;
  int64_t rows[kRowsAtOnce];
};

// Zeros stand in for the lanes from `count` on.
template <class Factor>
INLINE Floats load_factors(const Factor* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Factor rest[kLanes] = {};
  std::copy_n(from, std::max<int64_t>(count, 0), rest);
  return load(rest);
}

bool has_terms(const LowRankFactors& factors, int64_t slot) {
  const int32_t* ranks = factors.ranks + slot * factors.parts;
  return std::any_of(ranks, ranks + factors.parts, [](int32_t rank) { return rank > 0; });
}

// Adds the tiles of rows `first` to `end`, slot by slot, so that a thread's next tile finds its factors in the cache.
void add_tiles(const int32_t* row_slots, int64_t first, int64_t end, int64_t expert, const LowRankFactors& factors,
               std::vector<RowTile>& tiles) {
  for (int64_t slot = 0; first < end && slot < factors.slots; slot++) {
    if (!has_terms(factors, slot)) continue;
    RowTile tile{slot, expert, 0, {}};
    for (int64_t row = first; row < end; row++) {
      if (row_slots[row] != slot) continue;
      tile.rows[tile.count++] = row;
      if (tile.count < kRowsAtOnce) continue;
      tiles.push_back(tile);
      tile.count = 0;
    }
    if (tile.count) tiles.push_back(tile);
  }
}

// narrow[j * kRowsAtOnce + row] is the dot product of x[row] and A's row j. Several of A's rows go by at once.
template <int Rows, class Factor>
void project_down(const float* const* x, const Factor* a, int64_t rank, int64_t inputs, float* narrow) {
  for (int64_t j = 0; j < rank; j += kSumsARow) {
    const auto row_of_a = [&](int side) { return std::min(j + side, rank - 1); };
    Floats sums[kSumsARow][Rows] = {};
    const auto add_products = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      UNROLLED_FOR (int side = 0; side < kSumsARow; side++) {
        const Factor* from = a + row_of_a(side) * inputs + at;
        prefetch(from + kSumsARow * inputs);
        const Floats weights = load_factors(from, count);
        UNROLLED_FOR (int row = 0; row < Rows; row++)
          sums[side][row] = fma(load_first(x[row] + at, count), weights, sums[side][row]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= inputs; at += kLanes) add_products(at, kLanes);
    if (at < inputs) add_products(at, inputs - at);
    UNROLLED_FOR (int side = 0; side < kSumsARow; side++) {
      UNROLLED_FOR (int row = 0; row < Rows; row++)
        narrow[row_of_a(side) * kRowsAtOnce + row] = sum_lanes(sums[side][row]);
    }
  }
}

// Adds to outputs `first` to `end` of each y[row]. Each output is one chain of additions, in the order of B's rows.
template <int Rows, class Factor>
void project_up(const float* narrow, const Factor* b, int64_t rank, int64_t outputs, int64_t first, int64_t end,
                float* const* y) {
  const auto add_panel = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Floats sums[kSumsARow][Rows] = {};
    for (int64_t j = 0; j < rank; j++) {
      const Factor* from = b + j * outputs + at;
      UNROLLED_FOR (int byte = 0; byte < kOutputsAtOnce * int(sizeof(Factor)); byte += kCacheLine)
        prefetch(reinterpret_cast<const char*>(from) + kBytesAhead + byte);
      Floats weights[kSumsARow];
      UNROLLED_FOR (int side = 0; side < kSumsARow; side++)
        weights[side] = load_factors(from + side * kLanes, count - side * kLanes);
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Floats factor = splat(narrow[j * kRowsAtOnce + row]);
        UNROLLED_FOR (int side = 0; side < kSumsARow; side++)
          sums[side][row] = fma(factor, weights[side], sums[side][row]);
      }
    }
    UNROLLED_FOR (int side = 0; side < kSumsARow; side++) {
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        float* to = y[row] + at + side * kLanes;
        const int64_t left = count - side * kLanes;
        store_first(to, load_first(to, left) + sums[side][row], left);
      }
    }
  };
  int64_t at = first;
  for (; at + kOutputsAtOnce <= end; at += kOutputsAtOnce) add_panel(at, kOutputsAtOnce);
  if (at < end) add_panel(at, end - at);
}

template <int Rows, class Factor>
void add_part(const float* x, const RowTile& tile, int64_t part, const LowRankFactors& factors, float* y) {
  if constexpr (Rows > 1) {
    if (tile.count < Rows) return add_part<Rows - 1, Factor>(x, tile, part, factors, y);
  }
  const int64_t rank = std::min<int64_t>(factors.ranks[tile.slot * factors.parts + part], factors.max_rank);
  if (rank <= 0) return;
  const float* inputs[Rows];
  float* outputs[Rows];
  for (int row = 0; row < Rows; row++) {
    inputs[row] = x + tile.rows[row] * factors.inputs;
    outputs[row] = y + tile.rows[row] * factors.outputs;
  }
  const int64_t matrix = tile.slot * factors.experts + tile.expert;
  const Factor* a =
      static_cast<const Factor*>(factors.a) + (matrix * factors.parts + part) * factors.max_rank * factors.inputs;
  const Factor* b = static_cast<const Factor*>(factors.b) + matrix * factors.max_rank * factors.outputs;
  static thread_local Scratch<float> scratch;
  float* narrow = scratch.take(rank * kRowsAtOnce);
  project_down<Rows>(inputs, a, rank, factors.inputs, narrow);
  const int64_t first = part ? factors.part_ends[part - 1] : 0;
  project_up<Rows>(narrow, b, rank, factors.outputs, first, factors.part_ends[part], outputs);
}

}  // namespace

void add_low_rank(const float* x, int64_t rows, const int32_t* row_slots, const int32_t* group_sizes,
                  const LowRankFactors& factors, float* y) {
  static thread_local std::vector<RowTile> own_tiles;
  std::vector<RowTile>& tiles = own_tiles;  // the workers must see this thread's, and not their own
  tiles.clear();
  for (int64_t expert = 0, first = 0; expert < factors.experts; expert++) {
    const int64_t end = group_sizes ? std::min(first + group_sizes[expert], rows) : rows;
    add_tiles(row_slots, first, end, expert, factors, tiles);
    first = end;
  }
  const auto add = factors.is_half ? add_part<kRowsAtOnce, Half> : add_part<kRowsAtOnce, float>;
  parallel_for(tiles.size() * factors.parts,
               [&](int64_t task) { add(x, tiles[task / factors.parts], task % factors.parts, factors, y); });
}

}  // namespace pallasite
