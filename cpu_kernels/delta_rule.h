// The gated delta rule, with the norms of its queries and keys before it, and the gated norm after it.
#pragma once

#include "recurrence.h"

namespace pallasite {

struct DeltaRule {
  int64_t key_heads, value_heads, key_size, value_size;
  const float* qkv;    // each row is all queries, all keys, all values
  const float* qkvz;   // the same before the convolution, and then the gates of the outputs
  const float* gates;  // each row is every head's strength, then every head's step, before their functions
  const float* log_rates;
  const float* step_bias;
  const float* norm_scale;
  float eps;
  float* slots;  // [slots, value_heads, key_size, value_size]
  float* y;      // [tokens, value_heads * value_size]
};

void delta_rule(const DeltaRule& rule, const StateBatch& batch);

}  // namespace pallasite
