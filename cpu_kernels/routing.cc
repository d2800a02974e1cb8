#include "routing.h"

#include <algorithm>
#include <numeric>

#include "simd.h"
#include "threads.h"

namespace pallasite {
namespace {

// Orders all floats as `lax.top_k` does, with NaNs and both zeros.
INLINE int32_t rank_of(float score) {
  const int32_t bits = read<int32_t>(&score);
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

}  // namespace

void top_k(const float* scores, int64_t rows, int64_t width, int64_t k, float* largest, int32_t* places) {
  parallel_rows(rows, width, [=](int64_t row) {
    float* best = largest + row * k;
    int32_t* best_places = places + row * k;
    for (int64_t place = 0; place < width; place++) {
      const float score = scores[row * width + place];
      if (place >= k && rank_of(score) <= rank_of(best[k - 1])) continue;
      int64_t at = std::min(place, k - 1);
      for (; at > 0 && rank_of(score) > rank_of(best[at - 1]); at--)
        best[at] = best[at - 1], best_places[at] = best_places[at - 1];
      best[at] = score, best_places[at] = place;
    }
  });
}

void sort_choices(const int32_t* chosen, int64_t count, int64_t live, int64_t experts, SortedChoices sorted) {
  const auto expert_of = [&](int64_t choice) { return std::clamp<int64_t>(chosen[choice], 0, experts - 1); };
  std::fill_n(sorted.group_sizes, experts, 0);
  for (int64_t choice = 0; choice < live; choice++) sorted.group_sizes[expert_of(choice)]++;

  static thread_local Scratch<int32_t> scratch;
  int32_t* next_rows = scratch.take(experts);
  std::exclusive_scan(sorted.group_sizes, sorted.group_sizes + experts, next_rows, 0);
  for (int64_t choice = 0; choice < count; choice++) {
    const int32_t row = choice < live ? next_rows[expert_of(choice)]++ : choice;
    sorted.rows[choice] = row;
    sorted.order[row] = choice;
  }
}

}  // namespace pallasite
