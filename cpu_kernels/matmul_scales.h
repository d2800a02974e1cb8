// A panel's scales and offsets as floats, whatever types its Scheme stores them in.
#pragma once

#include "matmul_loop.h"

namespace pallasite {

struct E8m0 {
  uint8_t bits;
};

INLINE Floats load(const E8m0* from) { return (Floats)(load_ints(&from->bits) << 23); }

// Calls body(numbers, unit), where load(numbers) times unit is their value.
template <class Body>
INLINE void with_numbers(NumberType type, const void* numbers, const Body& body) {
  switch (type) {
    case NumberType::kFloat32:
      return body(static_cast<const float*>(numbers), 1.f);
    case NumberType::kBfloat16:
      return body(static_cast<const Bfloat16*>(numbers), 1.f);
    case NumberType::kFloat16:
      return body(static_cast<const Half*>(numbers), 1.f);
    case NumberType::kInt8:
      return body(static_cast<const int8_t*>(numbers), 1.f);
    case NumberType::kUint8:
      return body(static_cast<const uint8_t*>(numbers), 1.f);
    case NumberType::kE4m3:
      return body(static_cast<const Fp8*>(numbers), kFp8Scale);
    case NumberType::kE8m0:
      return body(static_cast<const E8m0*>(numbers), 1.f);
    case NumberType::kNone:
      return;
  }
}

// The scales and offsets of a stretch of a panel's inputs: a weight is its scale times its level, less its offset.
class Stretch {
 public:
  static constexpr int kMostScales = 16;  // memory rests while they are read, so more would cost a Zen 5 time
  static int most_groups(const Scheme& scheme) { return kMostScales * scheme.group_size / kGroup; }  // of kGroup inputs

  Floats scales[kMostScales][2], offsets[kMostScales][2];  // by group of the Scheme, and by side

  explicit Stretch(const Scheme& scheme) : shift_(__builtin_ctz(scheme.group_size)) {}

  // Where the scale and the offset are of the stretch's input with this number.
  INLINE int place_of(int input) const { return input >> shift_; }

  // `first_input` begins a group of the Scheme.
  NOINLINE void read(const Panel& panel, int64_t first_input, int inputs) {
    const Scheme& scheme = *panel.scheme;
    const int64_t first = first_input >> shift_, end = first + place_of(inputs - 1) + 1;
    expand(scheme, scheme.scale_type, panel.scales, panel.scales + scheme.block_scales_at, first, end, scales);
    if (scheme.zero_type == NumberType::kNone) return;
    expand(scheme, scheme.zero_type, panel.zeros, panel.scales + scheme.block_zeros_at, first, end, offsets);
    if (scheme.zeros_are_minimums) return;
    for (int at = 0; at < end - first; at++) offsets[at][0] *= scales[at][0], offsets[at][1] *= scales[at][1];
  }

 private:
  static INLINE void expand(const Scheme& scheme, NumberType type, const void* by_group, const char* by_block,
                            int64_t first, int64_t end, Floats (*to)[2]) {
    with_numbers(type, by_group, [&](auto numbers, float unit) INLINE_LAMBDA {
      const auto fill = [&](int64_t from, int64_t until, Floats left, Floats right) INLINE_LAMBDA {
        TWICE_UNROLLED_FOR (auto at = numbers + from * kPanel; at < numbers + until * kPanel; at += kPanel, to++)
          (*to)[0] = load(at) * left, (*to)[1] = load(at + kLanes) * right;
      };
      if (scheme.block_type == NumberType::kNone) return fill(first, end, splat(unit), splat(unit));

      const int shift = __builtin_ctz(scheme.block_size) - __builtin_ctz(scheme.group_size);
      with_numbers(scheme.block_type, by_block, [&](auto factors, float) INLINE_LAMBDA {
        for (int64_t block = first >> shift; block << shift < end; block++) {
          fill(std::max(first, block << shift), std::min(end, (block + 1) << shift),
               load(factors + block * kPanel) * unit, load(factors + block * kPanel + kLanes) * unit);
        }
      });
    });
  }

  int shift_;
};

}  // namespace pallasite
