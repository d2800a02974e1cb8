// Causal attention with no cache, and its gradient, for training. No array of all the scores is ever made.
#pragma once

#include <cstdint>

namespace pallasite {

struct DenseAttention {
  int64_t tokens, heads, kv_heads, head_size;
  const float* queries;          // [tokens, heads, head_size], rotated and scaled
  const float *keys, *values;    // [tokens, kv_heads, head_size]
  const int32_t* first_visible;  // a token sees the tokens from this one to itself
};

// Each is [tokens, heads, head_size]: the caller adds up those of the heads that share a key.
struct AttentionGradients {
  float *queries, *keys, *values;
};

void dense_attention(const DenseAttention& inputs, float* attended);
void dense_attention_backward(const DenseAttention& inputs, const float* attended_gradient, AttentionGradients out);

}  // namespace pallasite
