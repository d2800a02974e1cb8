// Latent attention in the absorbed form. No result depends on the other rows of a batch, or on the number of threads.
#pragma once

#include <cstdint>

#include "attention.h"

namespace pallasite {

// The numbers are those of WEIGHT_TYPES in calls/latent.py.
enum class FloatType : int32_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

// One of the two things that are cached for a token.
struct CachedRows {
  int64_t size;
  int64_t width;  // size, padded to whole panels
  void* codes;    // [pages, kPageSize, width]
  float* scales;  // [pages, kPageSize], for 8-bit formats and kScaledInt16
};

struct LatentAttention {
  int64_t heads, key_size, value_size;
  float scale;
  bool interleaved;

  int64_t sequences, max_pages;
  const int32_t *positions, *token_pages, *query_starts, *page_table;

  const float* queries;          // [tokens, heads, key_size + rotary_keys.size]
  const float* new_latents;      // [tokens, latents.size]
  const float* new_rotary_keys;  // [tokens, rotary_keys.size]
  const float *cos, *sin;        // [tokens, rotary_keys.size / 2]
  float* out;                    // [tokens, heads, value_size]

  // For adapters, or null. It is added to the queries in the latents' space, and gets what they attend to there.
  float* shifts;  // [heads, tokens, latents.size]
  int64_t tokens;
  float* shift_of(int64_t token, int64_t head) const { return shifts + (head * tokens + token) * latents.size; }

  FloatType weight_type;
  const void* up;  // [heads, key_size + value_size, latents.size]

  CacheType format;
  bool may_round;  // queries and softmax weights, to multiply an int8 cache in integers
  CachedRows latents, rotary_keys;
};

// The queries of some tokens in the latents' space. Attending replaces each one's latent part with its result.
struct AbsorbedQueries {
  int64_t first_token, tokens, heads;
  int64_t width;  // latents.width + rotary_keys.width
  float* data;    // [tokens, heads, width]

  float* at(int64_t token, int64_t head) const { return data + (token * heads + head) * width; }
};

void latent_attention(const LatentAttention& attention);

// Its steps, after the cache is written.
void absorb_keys(const LatentAttention& attention, const AbsorbedQueries& queries);
void attend_to_latents(const LatentAttention& attention, const AbsorbedQueries& queries);
void expand_values(const LatentAttention& attention, const AbsorbedQueries& attended);

}  // namespace pallasite
