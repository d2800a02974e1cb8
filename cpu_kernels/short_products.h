// Dot products of 16-bit integers on AVX2, which multiplies twice as many of those as of floats.
#pragma once

#include "simd.h"

namespace pallasite {

// Adds to each lane the dot product of its two numbers with the two of x.
INLINE Ints add_dot_i16(Ints sum, Ints w, Ints x) {
  // GCC would copy the sum to another register and back.
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)w, (__m256i)x)));
  return sum;
}

INLINE Ints to_shorts(Ints first, Ints second) {
  return (Ints)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE Ints load_shorts(const int16_t* from) { return read<Ints>(from); }
INLINE Ints load_shorts(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }

}  // namespace pallasite
