// Rounding floats to the elements of a cache, or to the codes of weights.
#pragma once

#include "vector_math.h"

namespace pallasite {

INLINE void encode(Floats x, float* to) { write(to, x); }
INLINE void encode(Floats x, Half* to) { write(to, to_halves(x)); }
INLINE void encode(Floats x, int8_t* to) { write(to, to_bytes(round_to_ints(x))); }
INLINE void encode(Floats x, Fp8* to) {
  Ints size = (Ints)x & 0x7fffffff;
  Ints normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20, small = round_to_ints((Floats)size * 512.f);
  write(to, to_bytes((select(size < (121 << 23), small, normal) & 0x7f) | ((Ints)x >> 24 & ~0x7f)));
}

// Writes `width` elements, zeros past the head, and returns the scale that 8-bit codes need.
template <class Element>
float encode_head(const float* x, int64_t head_size, int64_t width, Element* to) {
  float scale = 1;
  if constexpr (sizeof(Element) == 1)
    scale = largest_magnitude(x, head_size) / (std::is_same_v<Element, Fp8> ? 448 : 127);
  const float inverse = scale > 0 ? 1 / scale : 0;
  for (int64_t at = 0; at < width; at += kLanes) encode(load_first(x + at, head_size - at) * inverse, to + at);
  return scale;
}

}  // namespace pallasite
