// One group of the inputs and of the weights of an int8 or int4 product.
#pragma once

#include "byte_products.h"
#include "matmul_loop.h"

namespace pallasite {

// The build that has matmul_int4_pairs.h leaves room in a byte for the sum of an input and a code.
#if defined(PALLASITE_BF16) && !defined(PALLASITE_AMX)
constexpr int kLargestInt4Input = 120;
#else
constexpr int kLargestInt4Input = 127;
#endif

template <bool ForBytes>
struct RoundedGroup {
  static constexpr int kSteps = kGroup / 4;
  int32_t words[kSteps];  // four inputs each
  float scale;
  union {
    float zero_weight;  // what one step of an int4 zero point adds to the group's product
    int32_t minus_128_sums;
  };

  INLINE void fill(const float* x, int64_t count, const Scheme&) {
    Ints largest{};
    for (int at = 0; at < kGroup; at += kLanes) {
      const Floats inputs = load_first(x + at, count - at);
      largest = larger(largest, larger(magnitude_bits(inputs), magnitude_bits(ForBytes ? reach_i8(inputs) : inputs)));
    }
    scale = largest_of_bits(largest) / (ForBytes ? 127 : kLargestInt4Input);
    const float inverse = scale > 0 ? 1 / scale : 0;
    Ints sums{};
    for (int at = 0; at < kGroup; at += kLanes) {
      Ints rounded = round_to_ints(load_first(x + at, count - at) * inverse);
      write(words + at / 4, to_bytes(rounded));
      sums += rounded;
    }
    const int32_t sum = sum_lanes(sums);
    if (ForBytes)
      minus_128_sums = -128 * sum;
    else
      zero_weight = scale * sum / -16;
  }
};

// One group of a panel's weights, as they are stored.
struct Int8Block {
  using Group = RoundedGroup<true>;
  static constexpr int kBytes = kGroup * kPanel, kScaleBytes = 0;
  const char* codes;

  INLINE Int8Block(Panel panel, int64_t group) : codes(panel.codes + group * kBytes) {}
  static constexpr int input_of(int step) { return step; }
  INLINE Ints weights(int step, int side) const {
    return prepare_i8(read<Ints>(codes + (step * 2 + side) * sizeof(Ints)));
  }
  static INLINE Ints start(const Group& x) { return start_dot_i8(x.minus_128_sums); }
  static INLINE Ints add(Ints dot, Ints w, Ints x) { return add_dot_i8(dot, w, x); }
  INLINE Floats finish(Ints dot, const Group& x, int, Floats sum) const {
    return fma(to_floats(dot), splat(x.scale), sum);
  }
};

struct Int4Block {
  using Group = RoundedGroup<false>;
  static constexpr int kBytes = kGroup * kPanel / 2, kScaleBytes = kPanel * (sizeof(Half) + sizeof(uint8_t));
  const char* codes;
  Floats scales[2], zeros[2];

  INLINE Int4Block(Panel panel, int64_t group) : codes(panel.codes + group * kBytes) {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
      scales[side] = load(reinterpret_cast<const Half*>(panel.scales) + group * kPanel + side * kLanes);
      zeros[side] = load(panel.zeros + group * kPanel + side * kLanes);
    }
  }
  // The high halves of a word's bytes belong to the inputs sixteen further on.
  static constexpr int input_of(int step) { return step / 2 + step % 2 * Group::kSteps / 2; }
  INLINE Ints weights(int step, int side) const {
    return read<Ints>(codes + (step / 2 * 2 + side) * sizeof(Ints)) >> 4 * (step % 2) & 0x0f0f0f0f;
  }
  static INLINE Ints start(const Group&) { return Ints{}; }
  static INLINE Ints add(Ints dot, Ints w, Ints x) { return add_dot_u4(dot, w, x); }
  INLINE Floats finish(Ints dot, const Group& x, int side, Floats sum) const {
    return fma(fma(to_floats(finish_dot_u4(dot)), splat(x.scale), zeros[side] * x.zero_weight), scales[side], sum);
  }
};

}  // namespace pallasite
