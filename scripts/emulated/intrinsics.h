// The AVX-512 intrinsics that the kernels use, on AVX2. The compiler reads this before each source.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

template <class T>
struct Lanes {
  static constexpr int kCount = 64 / sizeof(T);
  T at[kCount];
};

template <class To, class From>
To cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A vector whose lanes are `lane(0)`, `lane(1)` and so on.
template <class Vector, class T, class Lane>
Vector make(Lane lane) {
  Lanes<T> lanes;
  for (int index = 0; index < lanes.kCount; index++) lanes.at[index] = lane(index);
  return cast<Vector>(lanes);
}

template <class T, class Vector>
T lane_of(const Vector& vector, int index) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof(T), sizeof value);
  return value;
}

template <class From, class To, class Vector>
__m512i widen(Vector narrow) {
  return make<__m512i, To>([&](int index) { return lane_of<From>(narrow, index); });
}

// The processor flushes subnormal numbers to zero.
inline uint16_t to_bfloat16(uint32_t bits) {
  const uint32_t size = bits & 0x7fffffff;
  if (size > 0x7f800000) return bits >> 16 | 0x40;
  if (size < 0x00800000) return bits >> 16 & 0x8000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __m512i to_bfloat16(__m512 high, __m512 low) {
  return make<__m512i, uint16_t>([&](int at) { return to_bfloat16(lane_of<uint32_t>(at < 16 ? low : high, at % 16)); });
}

template <class T>
__m512i permute(__m512i low, __m512i places, __m512i high) {
  return make<__m512i, T>([&](int index) {
    const T place = lane_of<T>(places, index);
    return lane_of<T>(place & Lanes<T>::kCount ? high : low, place % Lanes<T>::kCount);
  });
}

inline __m512i repeat(__m128i quarter) {
  return make<__m512i, int32_t>([&](int index) { return lane_of<int32_t>(quarter, index % 4); });
}

inline __m512 permute_floats(__m512i places, __m512 floats) {
  return make<__m512, float>([&](int index) { return lane_of<float>(floats, lane_of<uint32_t>(places, index) % 16); });
}

}  // namespace emulated

// Most are the AVX2 instruction on each half of a vector.
#define EMULATED_HALVES(Whole, Half, expression)       \
  ({                                                   \
    Half halves[2];                                    \
    for (int half : {0, 1}) halves[half] = expression; \
    emulated::cast<Whole>(halves);                     \
  })
#define FLOATS_HALF(x) emulated::lane_of<__m256>(x, half)
#define INTS_HALF(x) emulated::lane_of<__m256i>(x, half)
#define BY_HALVES(name, a, b) EMULATED_HALVES(__m512i, __m256i, _mm256_##name(INTS_HALF(a), INTS_HALF(b)))

#define _mm512_madd_epi16(a, b) BY_HALVES(madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) BY_HALVES(maddubs_epi16, a, b)
#define _mm512_mulhrs_epi16(a, b) BY_HALVES(mulhrs_epi16, a, b)
#define _mm512_packs_epi32(a, b) BY_HALVES(packs_epi32, a, b)
#define _mm512_shuffle_epi8(a, b) BY_HALVES(shuffle_epi8, a, b)
#define _mm512_unpackhi_epi16(a, b) BY_HALVES(unpackhi_epi16, a, b)
#define _mm512_unpacklo_epi16(a, b) BY_HALVES(unpacklo_epi16, a, b)
#define _mm512_unpackhi_epi8(a, b) BY_HALVES(unpackhi_epi8, a, b)
#define _mm512_unpacklo_epi8(a, b) BY_HALVES(unpacklo_epi8, a, b)
#define _mm512_fmadd_ps(a, b, c) \
  EMULATED_HALVES(__m512, __m256, _mm256_fmadd_ps(FLOATS_HALF(a), FLOATS_HALF(b), FLOATS_HALF(c)))
#define _mm512_max_ps(a, b) EMULATED_HALVES(__m512, __m256, _mm256_max_ps(FLOATS_HALF(a), FLOATS_HALF(b)))
#define _mm512_cvtph_ps(x) EMULATED_HALVES(__m512, __m256, _mm256_cvtph_ps(emulated::lane_of<__m128i>(x, half)))

// Without optimization, GCC has these two as macros.
#undef _mm512_cvtps_ph
#undef _mm512_permute_ps
#define _mm512_cvtps_ph(x, mode) EMULATED_HALVES(__m256i, __m128i, _mm256_cvtps_ph(FLOATS_HALF(x), mode))
#define _mm512_permute_ps(x, order) EMULATED_HALVES(__m512, __m256, _mm256_permute_ps(FLOATS_HALF(x), order))

#define _mm512_cvtepi8_epi16 emulated::widen<int8_t, int16_t>
#define _mm512_cvtepi8_epi32 emulated::widen<int8_t, int32_t>
#define _mm512_cvtepu8_epi32 emulated::widen<uint8_t, int32_t>
#define _mm512_cvtepu16_epi32 emulated::widen<uint16_t, int32_t>
#define _mm512_cvtne2ps_pbh emulated::to_bfloat16
#define _mm512_broadcast_i32x4 emulated::repeat
#define _mm512_permutex2var_epi8 emulated::permute<uint8_t>
#define _mm512_permutex2var_epi32 emulated::permute<uint32_t>
#define _mm512_permutexvar_epi8(places, bytes) emulated::permute<uint8_t>(bytes, places, bytes)
#define _mm512_permutexvar_epi32(places, ints) emulated::permute<uint32_t>(ints, places, ints)
#define _mm512_permutexvar_ps emulated::permute_floats
#define _mm512_set1_epi8(value) (emulated::make<__m512i, int8_t>([](int) { return value; }))
#define _mm512_set1_epi16(value) (emulated::make<__m512i, int16_t>([](int) { return value; }))
