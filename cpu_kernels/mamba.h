// Mamba-2's recurrence. It runs token by token, so no result depends on where a chunk begins.
#pragma once

#include "recurrence.h"

namespace pallasite {

struct Mamba {
  int64_t heads, head_size, groups, state_size;
  float least_step, most_step;
  const float* convolved;                     // [tokens, channels]: all x, all B, then all C
  const float* projected;                     // [tokens, inner + channels + heads]: gates first, and steps last
  const float *log_rates, *step_bias, *skip;  // [heads]
  float* slots;                               // [slots, heads, state_size, head_size]
  float* y;                                   // [tokens, inner], gated

  int64_t inner() const { return heads * head_size; }
  int64_t channels() const { return inner() + 2 * groups * state_size; }
};

void mamba(const Mamba& mamba, const StateBatch& batch);

}  // namespace pallasite
