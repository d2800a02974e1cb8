#include "quantizing.h"

#include <cfloat>
#include <cmath>
#include <vector>

#include "cache_codes.h"
#include "matmul_scales.h"

namespace pallasite {
namespace {

constexpr float kLargestInt8 = 127, kLargestFp8 = 448, kLargestInt4 = 15, kZerosInStep = 16;

// Pads the last vector with zeros.
void widen(FloatRows rows, int64_t first, int64_t count, float* to) {
  with_numbers(rows.type, rows.weights, [&](auto weights, float) {
    weights += first;
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) write(to + at, load(weights + at));
    if (at == count) return;
    std::decay_t<decltype(*weights)> last[kLanes] = {};
    std::copy(weights + at, weights + count, last);
    write(to + at, load(last));
  });
}

INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats clip(Floats x, float low, float high) { return smaller(larger(x, splat(low)), splat(high)); }
INLINE Floats nearest_whole(Floats x) { return x + kRounder - kRounder; }
INLINE Floats reciprocal(Floats x) { return x >= FLT_MIN ? 1 / x : Floats{}; }

float best_stretch(const std::vector<float>& row, int64_t width, float scale, ScaleSearch search) {
  float best = 1, least_error = INFINITY;
  for (const float* stretch = search.stretches; stretch < search.stretches + search.num_stretches; stretch++) {
    const Floats inverse = reciprocal(splat(scale * *stretch));
    Floats errors{};
    for (int64_t at = 0; at < width; at += kLanes) {
      const Floats steps = load(&row[at]) * inverse;
      const Floats misses = nearest_whole(clip(steps, -kLargestInt8, kLargestInt8)) - steps;
      errors += misses * misses * load_first(search.importance + at, width - at);
    }
    const float error = sum_lanes(errors) * (*stretch * *stretch);
    if (error < least_error) best = *stretch, least_error = error;
  }
  return best;
}

// Each lane has a group of its own. Its scale and zero point are the nearest that can be stored.
struct Grid {
  Shorts stored_scales;
  Floats scales, inverse, zeros;

  INLINE Grid(Floats wanted_scales, Floats lowest) : stored_scales(to_halves(wanted_scales)) {
    scales = load(reinterpret_cast<const Half*>(&stored_scales));
    inverse = reciprocal(scales);
    zeros = nearest_whole(clip(-lowest * reciprocal(wanted_scales) * kZerosInStep, 0, UINT8_MAX));
  }

  INLINE Floats codes(Floats weights) const {
    return nearest_whole(clip(weights * inverse + zeros * (1 / kZerosInStep), 0, kLargestInt4));
  }
};

// Each group's range at first, and then the line that best fits the codes that it gave.
Grid fit_grid(const Floats (&weights)[kGroup], int refits) {
  Floats low{}, high{}, mean{};
  for (Floats weight : weights) low = smaller(low, weight), high = larger(high, weight), mean += weight;
  mean *= 1.f / kGroup;
  const Floats nan_if_any = mean - mean;
  Grid grid((high - low) / kLargestInt4 + nan_if_any, low);
  for (int refit = 0; refit < refits; refit++) {
    Floats sum{}, squares{}, products{};
    for (Floats weight : weights) {
      const Floats code = grid.codes(weight);
      sum += code, squares += code * code, products += code * weight;
    }
    const Floats mean_code = sum * (1.f / kGroup), variance = squares * (1.f / kGroup) - mean_code * mean_code;
    const Floats best_slope = (products * (1.f / kGroup) - mean_code * mean) * reciprocal(variance);
    const Floats slope = select((best_slope > 0) & (variance > 1e-3f), best_slope, grid.scales);  // none if constant
    grid = Grid(slope, mean - slope * mean_code);
  }
  return grid;
}

}  // namespace

void quantize_rows(FloatRows rows, bool to_fp8, ScaleSearch search, uint8_t* codes, float* scales) {
  const float largest_code = to_fp8 ? kLargestFp8 : kLargestInt8;
  std::vector<float> row(round_up(rows.width, kLanes));
  std::vector<uint8_t> row_codes(row.size());
  for (int64_t index = 0; index < rows.count; index++) {
    widen(rows, index * rows.width, rows.width, row.data());
    const float scale = largest_magnitude(row.data(), row.size()) * (1 / largest_code);
    scales[index] = scale * best_stretch(row, rows.width, scale, search);
    const Floats inverse = reciprocal(splat(scales[index]));
    for (size_t at = 0; at < row.size(); at += kLanes) {
      const Floats steps = clip(load(&row[at]) * inverse, -largest_code, largest_code);
      if (to_fp8)
        encode(steps, reinterpret_cast<Fp8*>(&row_codes[at]));
      else
        encode(steps, reinterpret_cast<int8_t*>(&row_codes[at]));
    }
    std::copy_n(row_codes.data(), rows.width, codes + index * rows.width);
  }
}

void quantize_to_int4(FloatRows groups, int refits, uint8_t* codes, uint16_t* scales, uint8_t* zeros) {
  constexpr int kBytes = kGroup / 2;  // the high halves of a group's bytes belong to its later inputs
  float by_group[kLanes][kGroup] = {};
  for (int64_t first = 0; first < groups.count; first += kLanes) {
    const int count = std::min<int64_t>(kLanes, groups.count - first);
    widen(groups, first * kGroup, count * kGroup, by_group[0]);
    Floats weights[kGroup];
    for (int at = 0; at < kGroup; at++) {
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) weights[at][lane] = by_group[lane][at];
    }
    const Grid grid = fit_grid(weights, refits);
    Ints words[kBytes / sizeof(int32_t)] = {};
    UNROLLED_FOR (int at = 0; at < kBytes; at++) {
      const Ints byte = round_to_ints(grid.codes(weights[at]) + 16 * grid.codes(weights[at + kBytes]));
      words[at / 4] |= byte << at % 4 * 8;
    }
    for (int lane = 0; lane < count; lane++) {
      for (int at = 0; at < kBytes; at += 4) write(codes + (first + lane) * kBytes + at, words[at / 4][lane]);
      scales[first + lane] = grid.stored_scales[lane], zeros[first + lane] = grid.zeros[lane];
    }
  }
}

}  // namespace pallasite
