// Arithmetic on 16-bit integers, for the builds that multiply twice as many of those as of floats.
//   add_dot_i16 adds to each lane the dot product of its two numbers with the two of x. It wraps around.
//   multiply_fractions gives a * b / 2^15, rounded.
//   join_bytes makes numbers of the first or the second eight in every sixteen of its low and its high bytes.
//   join_shorts makes pairs, in the same way, of the first or the second four in every eight of two vectors' numbers.
//   interleave_quads gives one half of the lanes of two vectors, taken four at a time by turns, which undoes either
//   order.
#pragma once

#include "simd.h"

#if defined(PALLASITE_AVX512)
#include "x86_instructions.h"
#endif

namespace pallasite {

#if defined(PALLASITE_AVX512)

INLINE Ints add_dot_i16(Ints sum, Ints w, Ints x) { return add_short_products(sum, w, x); }
INLINE Ints multiply_fractions(Ints a, Ints b) { return (Ints)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints repeated_table(const int8_t (&table)[16]) { return (Ints)_mm512_broadcast_i32x4(read<__m128i>(table)); }

INLINE Ints join_bytes(Ints low, Ints high, int half) {
  return (Ints)(half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                     : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}

INLINE Ints join_shorts(Ints low, Ints high, int half) {
  return (Ints)(half ? _mm512_unpackhi_epi16((__m512i)low, (__m512i)high)
                     : _mm512_unpacklo_epi16((__m512i)low, (__m512i)high));
}

INLINE Ints interleave_quads(Ints first, Ints second, int half) {
  const Ints places = Ints{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23} + 8 * half;
  return (Ints)_mm512_permutex2var_epi32((__m512i)first, (__m512i)places, (__m512i)second);
}

INLINE Ints to_shorts(Ints first, Ints second) {
  const Ints places = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return (Ints)_mm512_permutexvar_epi32((__m512i)places, _mm512_packs_epi32((__m512i)first, (__m512i)second));
}

INLINE Ints load_shorts(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from)); }

#else

INLINE Ints add_dot_i16(Ints sum, Ints w, Ints x) {
  // GCC would copy the sum to another register and back.
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)w, (__m256i)x)));
  return sum;
}
INLINE Ints multiply_fractions(Ints a, Ints b) { return (Ints)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints repeated_table(const int8_t (&table)[16]) {
  return (Ints)_mm256_broadcastsi128_si256(read<__m128i>(table));
}

INLINE Ints join_bytes(Ints low, Ints high, int half) {
  return (Ints)(half ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                     : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
}

INLINE Ints join_shorts(Ints low, Ints high, int half) {
  return (Ints)(half ? _mm256_unpackhi_epi16((__m256i)low, (__m256i)high)
                     : _mm256_unpacklo_epi16((__m256i)low, (__m256i)high));
}

INLINE Ints interleave_quads(Ints first, Ints second, int half) {
  return (Ints)(half ? _mm256_permute2x128_si256((__m256i)first, (__m256i)second, 0x31)
                     : _mm256_permute2x128_si256((__m256i)first, (__m256i)second, 0x20));
}

INLINE Ints to_shorts(Ints first, Ints second) {
  return (Ints)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE Ints load_shorts(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }

#endif

INLINE Ints load_shorts(const int16_t* from) { return read<Ints>(from); }

}  // namespace pallasite
