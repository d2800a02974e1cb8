// What a mixture of experts would otherwise sort in XLA, whose sorts wake threads on the cores that the products need.
#pragma once

#include <cstdint>

namespace pallasite {

// Each row's k largest scores and their places, the largest first. Of equal ones, the earlier comes first.
void top_k(const float* scores, int64_t rows, int64_t width, int64_t k, float* largest, int32_t* places);

// As `SortedChoices` in model/ops/batch.py.
struct SortedChoices {
  int32_t *order, *rows, *group_sizes;
};

// Only the first `live` of the choices count. The others keep their places.
void sort_choices(const int32_t* chosen, int64_t count, int64_t live, int64_t experts, SortedChoices sorted);

}  // namespace pallasite
