// Arithmetic on vectors, the same for every instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "simd.h"

namespace pallasite {

template <class Vector>
INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

// Beside a constant, GCC would compare and blend.
#if defined(PALLASITE_AVX512)
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif defined(PALLASITE_AVX2)
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif

INLINE Ints lane_ids() {
  static constexpr int32_t kIds[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kIds);
}

// Lane by lane, because a vector whose address is taken stays in memory through the whole loop that sums into it.
template <int First, class Vector, size_t... At>
INLINE auto lanes_from(Vector x, std::index_sequence<At...>) {
  return typename VectorOf<std::decay_t<decltype(x[0])>, sizeof...(At)>::Type{x[First + At]...};
}

// Combines the lanes as a tree, in one fixed order.
template <class Vector, class Combine>
INLINE auto reduce(Vector x, Combine combine) {
  using Lane = std::decay_t<decltype(x[0])>;
  constexpr int kHalf = sizeof(Vector) / sizeof(Lane) / 2;
  if constexpr (kHalf == 1) {
    return combine(Lane(x[0]), Lane(x[1]));
  } else {
    constexpr std::make_index_sequence<kHalf> half;
    return reduce(combine(lanes_from<0>(x, half), lanes_from<kHalf>(x, half)), combine);
  }
}
template <class Vector>
INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}
template <class Vector>
INLINE auto largest_lane(Vector x) {
  return reduce(x, [](auto a, auto b) { return larger(a, b); });
}

// Magnitudes are compared as integers, so that a NaN wins and is not lost.
INLINE Ints magnitude_bits(Floats x) { return (Ints)x & 0x7fffffff; }
INLINE float largest_of_bits(Ints magnitudes) {
  const int32_t bits = largest_lane(magnitudes);
  return read<float>(&bits);
}
INLINE float largest_magnitude(const float* x, int64_t count) {
  Ints largest{};
  for (int64_t at = 0; at < count; at += kLanes)
    largest = larger(largest, magnitude_bits(load_first(x + at, count - at)));
  return largest_of_bits(largest);
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
INLINE Ints round_to_ints(Floats x) { return (Ints)(x + kRounder) - (Ints)splat(kRounder); }

// Replaces each vector, which is at most 88, by its exponential: exactly 0 far below zero. The vectors take each step
// together, because one alone is a long chain that leaves the processor waiting.
template <int Count>
INLINE void exponentiate(Floats (&x)[Count]) {
  Floats power[Count], rest[Count], series[Count];
  UNROLLED_FOR (int at = 0; at < Count; at++) {
    const Floats bounded = larger(splat(-88.f), x[at]);  // there the power's bits are all zero
    const Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), exponent = shifted - kRounder;
    rest[at] = fma(exponent, splat(-1.42860677e-6f), fma(exponent, splat(-0.693145752f), bounded));  // ln 2, in parts
    power[at] = (Floats)(((Ints)shifted + 127) << 23);
    series[at] = splat(1.f / 720);
  }
  UNROLLED_FOR (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    UNROLLED_FOR (int at = 0; at < Count; at++) series[at] = fma(series[at], rest[at], splat(term));
  }
  UNROLLED_FOR (int at = 0; at < Count; at++) x[at] = series[at] * power[at];
}

// The same to one part in 10,000, by a minimax cubic, for results that will be rounded to 16 bits.
template <int Count>
INLINE void exponentiate_roughly(Floats (&x)[Count]) {
  Floats power[Count], rest[Count], series[Count];
  UNROLLED_FOR (int at = 0; at < Count; at++) {
    const Floats bounded = larger(splat(-88.f), x[at]);
    const Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder + 127));  // with the exponent's bias
    rest[at] = fma(shifted - (kRounder + 127), splat(-0.693147181f), bounded);
    power[at] = (Floats)((Ints)shifted << 23);
    series[at] = splat(0.1651801f);
  }
  UNROLLED_FOR (float term : {0.5041310f, 1.0001958f, 1.f}) {
    UNROLLED_FOR (int at = 0; at < Count; at++) series[at] = fma(series[at], rest[at], splat(term));
  }
  UNROLLED_FOR (int at = 0; at < Count; at++) x[at] = series[at] * power[at];
}

// Finite far above zero.
INLINE Floats exp(Floats x) {
  Floats capped[] = {x > 88.f ? splat(88.f) : x};
  exponentiate(capped);
  return capped[0];
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
INLINE Floats tanh(Floats x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// Abramowitz and Stegun's formula 7.1.26 for erf, good to 1.5e-7.
INLINE Floats normal_cdf(Floats x) {
  Floats z = larger(x, -x) * 0.707106781f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  Floats tail = 0.5f * series * t * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

// The sums of `Rows` rows over one panel of outputs. Each lane adds its products in the order given, whatever
// `Rows` is: that is why a row's result never depends on the rows beside it.
template <int Rows>
struct Tile {
  Floats sums[Rows][2] = {};

  INLINE void add(const float* x, int64_t row_stride, Floats left, Floats right) {
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      Floats input = splat(x[row * row_stride]);
      sums[row][0] = fma(input, left, sums[row][0]);
      sums[row][1] = fma(input, right, sums[row][1]);
    }
  }

  INLINE void load(const float* from, int64_t row_stride) {
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      sums[row][0] = read<Floats>(from + row * row_stride);
      sums[row][1] = read<Floats>(from + row * row_stride + kLanes);
    }
  }

  INLINE void store(float* to, int64_t row_stride) const {
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      write(to + row * row_stride, sums[row][0]);
      write(to + row * row_stride + kLanes, sums[row][1]);
    }
  }
};

// Calls `body` with a count of rows as a compile-time constant.
template <int Most = kTileRows, class Body>
INLINE void with_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace pallasite
