// Vectors of floats in each width that the library is built for: AVX-512, AVX2, and plain compiler vectors for every
// other processor. Builds of one width differ only in their products; see byte_products.h and tiles.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(PALLASITE_AVX512) || defined(PALLASITE_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// These builds multiply bfloat16 and fp8 weights as 16-bit integers.
#if defined(PALLASITE_AVX2) || (defined(PALLASITE_VNNI) && !defined(PALLASITE_AMX))
#define PALLASITE_FIXED_POINT
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define TWICE_UNROLLED_FOR _Pragma("GCC unroll 2") for
#define NEVER_UNROLLED_FOR _Pragma("GCC unroll 1") for

namespace pallasite {

#if defined(PALLASITE_AVX512)
constexpr int kLanes = 16, kRegisters = 32, kTileRows = 12, kDotRows = 4, kScaledRows = 6;
constexpr bool kFusesMultiplyAdd = true;
#elif defined(PALLASITE_AVX2)
constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6, kDotRows = 4, kScaledRows = 4;
constexpr bool kFusesMultiplyAdd = true;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32, kTileRows = 6, kDotRows = 4, kScaledRows = 4;
constexpr bool kFusesMultiplyAdd = true;
#else
constexpr int kLanes = 4, kRegisters = 32, kTileRows = 6, kDotRows = 2, kScaledRows = 2;
constexpr bool kFusesMultiplyAdd = false;
#endif
constexpr int kPanel = 2 * kLanes;  // outputs that a tile of kTileRows rows keeps in registers
constexpr int kCacheLine = 64;

template <class T, int Count = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Bytes = VectorOf<int8_t>::Type;
using Shorts = VectorOf<int16_t>::Type;
using WideShorts = VectorOf<int16_t, 2 * kLanes>::Type;

struct Half {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};
struct Bfloat16Pair {
  int32_t bits;
};
struct Fp8 {
  uint8_t bits;
};  // e4m3
struct Fp8Pair {
  uint16_t bits;
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints select(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return (Floats)select(mask, (Ints)yes, (Ints)no); }
INLINE Floats load(const float* from) { return read<Floats>(from); }

constexpr int kIntoL1 = 3, kIntoL2 = 2, kReadOnce = 0;  // as a prefetch's locality
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, kIntoL2); }
INLINE void prefetch_floats(const float* first, int64_t count) {
  for (int64_t at = 0; at < count; at += kCacheLine / sizeof(float)) prefetch(first + at);
}

// On AVX2 they are spread out: a Zen 3 reads a tenth more slowly if they come eight at a time.
constexpr bool kPrefetchesInBursts = kLanes != 8;

// With only sixteen registers, GCC must be kept from regrouping a long sum, and from loading a value for each use.
template <class T>
INLINE T in_register(T x) {
#if defined(PALLASITE_AVX2)
  asm volatile("" : "+x"(x));
#endif
  return x;
}
// The same address, which the compiler takes for another: it then loads again, and keeps no register for the value.
template <class T>
INLINE const T* afresh(const T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Zeros stand in for the lanes from `count` on.
INLINE Floats load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats x{};
  for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
  return x;
}
INLINE void store_first(float* to, Floats x, int64_t count) {
  if (count >= kLanes) return write(to, x);
  for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

// Each instruction set supplies the same few functions:
//   load(Fp8*) gives values / kFp8Scale, as e4m3's bits slid into a half's.
//   look_up_floats gives the entry, in a table of sixteen, of each lane's lowest four bits.
constexpr float kFp8Scale = 256;

#if defined(PALLASITE_AVX512)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Floats load(const int8_t* from) { return to_floats((Ints)_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE Ints load_ints(const uint8_t* from) { return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Ints load_ints(const uint16_t* from) { return (Ints)_mm512_cvtepu16_epi32(read<__m256i>(from)); }
INLINE Floats load(const Fp8* from) {
  return _mm512_cvtph_ps((__m256i)(((Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)) << 7) & ~0x4000));
}
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats look_up_floats(const float* table, Ints codes) {
  return _mm512_permutexvar_ps((__m512i)codes, load(table));
}

#elif defined(PALLASITE_AVX2)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE __m128i eight_bytes(const void* from) { return _mm_cvtsi64_si128(read<int64_t>(from)); }
INLINE Floats load(const int8_t* from) { return to_floats((Ints)_mm256_cvtepi8_epi32(eight_bytes(from))); }
INLINE Ints load_ints(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(eight_bytes(from)); }
INLINE Ints load_ints(const uint16_t* from) { return (Ints)_mm256_cvtepu16_epi32(read<__m128i>(from)); }
INLINE Floats load(const Fp8* from) {
  return _mm256_cvtph_ps((__m128i)(((Shorts)_mm_cvtepi8_epi16(eight_bytes(from)) << 7) & ~0x4000));
}
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Bytes to_bytes(Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}
INLINE Floats look_up_floats(const float* table, Ints codes) {
  const Floats low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
  return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes), (Floats)(codes << 28));
}

#else

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__FP_FAST_FMAF)
  UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}
template <class T>
INLINE Ints widen(const void* from) {
  return __builtin_convertvector(read<typename VectorOf<T>::Type>(from), Ints);
}
INLINE Floats load(const int8_t* from) { return to_floats(widen<int8_t>(from)); }
INLINE Ints load_ints(const uint8_t* from) { return widen<uint8_t>(from); }
INLINE Ints load_ints(const uint16_t* from) { return widen<uint16_t>(from); }
#if defined(__aarch64__)
INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE Floats load(const Fp8* from) {
  return vcvt_f32_f16((float16x4_t)((__builtin_convertvector(read<Bytes>(from), Shorts) << 7) & ~0x4000));
}
INLINE Shorts to_halves(Floats x) { return (Shorts)vcvt_f16_f32(x); }
#else
// Small halves go through integers, because XLA's threads flush subnormal floats to zero.
INLINE Floats from_half_bits(Ints bits) {
  Ints size = bits & 0x7fff, normal = (size << 13) + select(size >= 0x7c00, splat(224 << 23), splat(112 << 23));
  return (Floats)(select(size < 0x400, (Ints)(to_floats(size) * 0x1p-24f), normal) | (bits & 0x8000) << 16);
}
INLINE Floats load(const Half* from) { return from_half_bits(widen<uint16_t>(from)); }
INLINE Floats load(const Fp8* from) { return from_half_bits((widen<int8_t>(from) << 7) & 0xbfff); }
INLINE Shorts to_halves(Floats x) {
  Ints size = (Ints)x & 0x7fffffff;
  Ints small = (Ints)((Floats)size + 0.5f) - (126 << 23);
  Ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Ints huge = select(size > 0x7f800000, splat(0x7e00), splat(0x7c00));
  Ints bits = select(size < (113 << 23), small, select(size < (143 << 23), normal, huge));
  return __builtin_convertvector(bits | ((Ints)x >> 16 & 0x8000), Shorts);
}
#endif
INLINE Floats look_up_floats(const float* table, Ints codes) {
  return Floats{table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
}

#endif

INLINE Floats load(const uint8_t* from) { return to_floats(load_ints(from)); }
INLINE Floats load(const Bfloat16* from) { return (Floats)(load_ints(&from->bits) << 16); }
#if !defined(PALLASITE_AVX2)
INLINE Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
#endif

}  // namespace pallasite
