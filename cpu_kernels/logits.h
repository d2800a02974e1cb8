// The passes over a row of logits that every sampled token takes. XLA's own are ten times slower.
#pragma once

#include <cstdint>

namespace pallasite {

// The first of the largest scores. Among NaNs, it is any place of the row.
int32_t argmax(const float* scores, int64_t count);

bool all_finite(const float* logits, int64_t count);

}  // namespace pallasite
