// Dot products of bytes, with the best instruction that a build has.
//   add_dot_* adds to each lane the dot product of its four bytes with the four bytes of x.
//   Nibble sums end with finish_dot_u4; byte sums begin with start_dot_i8, on weights from prepare_i8.
//   The inputs of a byte sum are scaled so that reach_i8 of them fits in a byte, as they themselves do.
//   prepare_i8 adds kByteBias to each byte.
//   look_up_bytes replaces each byte, below 16, by its entry in a table that every sixteen bytes repeat.
#pragma once

#include "simd.h"

#if defined(PALLASITE_VNNI)
#include "x86_instructions.h"
#endif

namespace pallasite {

#if defined(PALLASITE_AVX512)
INLINE Ints add_byte_pairs(Ints w, Ints x) { return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE Ints add_short_pairs(Ints x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
INLINE Floats neighbours(Floats x) { return _mm512_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1)); }
INLINE Ints look_up_bytes(Ints table, Ints codes) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }
#elif defined(PALLASITE_AVX2)
INLINE Ints add_byte_pairs(Ints w, Ints x) { return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE Ints add_short_pairs(Ints x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
INLINE Floats neighbours(Floats x) { return _mm256_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1)); }
INLINE Ints look_up_bytes(Ints table, Ints codes) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
#elif defined(__aarch64__)
INLINE Ints look_up_bytes(Ints table, Ints codes) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
#else
INLINE Ints look_up_bytes(Ints table, Ints codes) {
  using AllBytes = VectorOf<uint8_t, sizeof(Ints)>::Type;
  AllBytes found{};
  UNROLLED_FOR (size_t at = 0; at < sizeof(Ints); at++) found[at] = ((AllBytes)table)[((AllBytes)codes)[at]];
  return (Ints)found;
}
#endif

#if defined(PALLASITE_AVX512) || defined(PALLASITE_AVX2)
// x86 wants unsigned weights: add 128 to each, and take 128 times the inputs' sum back out.
constexpr int kByteBias = 128;
INLINE Ints prepare_i8(Ints w) { return w ^ int32_t(0x80808080); }
INLINE Ints start_dot_i8(int32_t minus_128_sums) { return splat(minus_128_sums); }
#else
constexpr int kByteBias = 0;
INLINE Ints prepare_i8(Ints w) { return w; }
INLINE Ints start_dot_i8(int32_t) { return Ints{}; }
#endif

#if (defined(PALLASITE_AVX512) || defined(PALLASITE_AVX2)) && !defined(PALLASITE_VNNI)

// A group's nibble products fit in 16 bits, so they are widened only once.
constexpr bool kSumsNibblesApart = true;
INLINE Ints add_dot_u4(Ints sum, Ints w, Ints x) {
  return in_register((Ints)((WideShorts)sum + (WideShorts)add_byte_pairs(w, x)));
}
INLINE Ints finish_dot_u4(Ints sum) { return add_short_pairs(sum); }
INLINE Ints add_dot_i8(Ints sum, Ints w, Ints x) { return in_register(sum + add_short_pairs(add_byte_pairs(w, x))); }
// Two neighbours' products are added in 16 bits, which holds 255 times 128. Sharing the range of a byte between them
// is cheaper by a third than any way around that.
INLINE Floats reach_i8(Floats x) { return x + neighbours(x); }

#else

INLINE Ints add_dot_i8(Ints sum, Ints w, Ints x) {
#if defined(PALLASITE_VNNI)
  return add_byte_quads(sum, w, x);
#elif defined(PALLASITE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
#else
  WideShorts a = (WideShorts)w, b = (WideShorts)x;
  Ints products = (Ints)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return sum + (products << 16 >> 16) + (products >> 16);
#endif
}
constexpr bool kSumsNibblesApart = false;
INLINE Ints add_dot_u4(Ints sum, Ints w, Ints x) { return add_dot_i8(sum, w, x); }
INLINE Ints finish_dot_u4(Ints sum) { return sum; }
INLINE Floats reach_i8(Floats x) { return x; }

#endif

}  // namespace pallasite
