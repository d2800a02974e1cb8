// What writing the cache and attending to it have in common.
#pragma once

#include "attention.h"
#include "vector_math.h"

namespace pallasite {

// An element of the pages of cache_fixed_point.h.
template <class Code>
struct InSquares {
  Code code;
};
template <class Element>
constexpr bool kInSquares = false;
template <class Code>
constexpr bool kInSquares<InSquares<Code>> = true;

// In attention_fixed_point.cc. The first is false on a build that lacks the other two.
bool has_pages_of_squares(const Attention& a);
void write_token_to_squares(const Attention& a, int64_t token);
void attend_to_squares(const Attention& a);

// Calls `body` with a null pointer of the cache's element type.
template <class Body>
void with_element(CacheType format, Body body) {
  switch (format) {
    case CacheType::kFloat16:
      return body(static_cast<Half*>(nullptr));
    case CacheType::kInt8:
      return body(static_cast<int8_t*>(nullptr));
    case CacheType::kFp8:
      return body(static_cast<Fp8*>(nullptr));
    default:
      return body(static_cast<float*>(nullptr));
  }
}

// `head` counts through a token's queries, then its keys, then its values.
INLINE const float* head_of(const Attention& a, int64_t token, int64_t head) {
  return a.qkv + (token * a.fused_heads + head) * a.head_size;
}

INLINE void copy_rotated(const Attention& a, int64_t token, int64_t head, float* to) {
  const float* from = head_of(a, token, head);
  const int64_t half = a.rotary_pairs;
  std::copy(from + 2 * half, from + a.head_size, to + 2 * half);
  for (int64_t at = 0; at < half; at += kLanes) {
    const int64_t left = half - at;
    const Floats low = load_first(from + at, left), high = load_first(from + half + at, left);
    const Floats cos = load_first(a.cos + token * half + at, left), sin = load_first(a.sin + token * half + at, left);
    store_first(to + at, low * cos - high * sin, left);
    store_first(to + half + at, high * cos + low * sin, left);
  }
}

}  // namespace pallasite
