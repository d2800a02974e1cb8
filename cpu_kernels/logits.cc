#include "logits.h"

#include <cmath>

#include "vector_math.h"

namespace pallasite {

int32_t argmax(const float* scores, int64_t count) {
  constexpr int kBlock = 16 * kLanes;
  // The first block with the largest peak, or the rest after the whole blocks, holds the answer.
  float peak = -INFINITY;
  int64_t best = 0, start = 0;
  for (; start + kBlock <= count; start += kBlock) {
    Floats peaks = load(scores + start);
    UNROLLED_FOR (int at = kLanes; at < kBlock; at += kLanes) peaks = larger(peaks, load(scores + start + at));
    if (const float own = largest_lane(peaks); own > peak) peak = own, best = start;
  }
  const auto look_through = [&](int64_t from, int64_t to) {
    for (int64_t at = from; at < to; at++) best = scores[at] > scores[best] ? at : best;
  };
  look_through(best, std::min(best + kBlock, start));
  look_through(start, count);
  return best;
}

bool all_finite(const float* logits, int64_t count) { return std::isfinite(largest_magnitude(logits, count)); }

}  // namespace pallasite
