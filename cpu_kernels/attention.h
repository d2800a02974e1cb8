// Paged attention. No result depends on the other rows of a batch, or on the number of threads.
#pragma once

#include <cstdint>

namespace pallasite {

// The numbers are those of CACHE_TYPES in calls/attention.py. Some have layouts of their own: see
// attention_bfloat16_pages.h and cache_fixed_point.h. kScaledInt16 is for latents alone.
enum class CacheType : int32_t {
  kFloat32 = 0,
  kBfloat16 = 1,
  kFloat16 = 2,
  kInt8 = 3,
  kInt16 = 4,
  kFp8 = 5,
  kScaledInt16 = 6
};

constexpr int kPageSize = 32;

struct Attention {
  int64_t heads, kv_heads, head_size;
  float scale;
  int64_t window;  // 0 for none
  float soft_cap;  // 0 for none
  const float* alibi_slopes;
  const float* sinks;  // for each head, the score of a key whose value is zero; or null

  int64_t sequences, max_pages;
  const int32_t *positions, *token_pages, *query_starts, *page_table;

  int64_t fused_heads;     // heads + 2 * kv_heads, or only `heads` where another layer writes the pages
  int64_t rotary_pairs;    // element i turns with element i + rotary_pairs; those after the pairs stay
  const float* qkv;        // [tokens, fused_heads, head_size]
  const float *cos, *sin;  // [tokens, rotary_pairs], or null
  float* out;              // [tokens, heads, head_size]

  CacheType format;
  int64_t value_width;               // head_size, padded to whole panels
  void* keys;                        // [pages, kv_heads, head_size, kPageSize]
  void* values;                      // [pages, kv_heads, kPageSize, value_width]
  float *key_scales, *value_scales;  // [pages, scale_heads, kPageSize], for 8-bit formats
  int64_t scale_heads;               // kv_heads, or more where layers with other heads share the arrays
};

constexpr int kMaxHeadSize = 512;

void write_cache(const Attention& attention);
void attend(const Attention& attention);

}  // namespace pallasite
