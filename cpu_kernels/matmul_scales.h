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

// For a stretch of inputs within one block: a weight is its slot's scale times its level, less its slot's offset.
// A slot is a group of kGroup inputs, or half of one.
class Stretch {
 public:
  static constexpr int kMostGroups = 8;
  static int groups_in(const Scheme& scheme) { return std::min(kMostGroups, scheme.block_size / kGroup); }

  Floats scales[2 * kMostGroups][2], offsets[2 * kMostGroups][2];

  NOINLINE void read(const Panel& panel, int64_t first_input, int slots, int slot_inputs) {
    // The lambdas hold copies, or each value would be read again after every store.
    const Scheme scheme = *panel.scheme;
    const int group_shift = __builtin_ctz(scheme.group_size);
    const int64_t block = first_input >> __builtin_ctz(scheme.block_size);

    const auto expand = [=](NumberType type, const void* by_group, const char* by_block, float step, Floats(*to)[2]) {
      Floats factors[2] = {splat(step), splat(step)};
      with_numbers(scheme.block_type, by_block, [&](auto numbers, float) {
        for (int side = 0; side < 2; side++) factors[side] *= load(numbers + block * kPanel + side * kLanes);
      });
      with_numbers(type, by_group, [=](auto numbers, float unit) {
        const Floats left = factors[0] * unit, right = factors[1] * unit;
        const auto fill = [=](int slot, int64_t group) {
          to[slot][0] = load(numbers + group * kPanel) * left;
          to[slot][1] = load(numbers + group * kPanel + kLanes) * right;
        };
        if (scheme.group_size == slot_inputs) {  // as in most GGUF types
          TWICE_UNROLLED_FOR (int slot = 0; slot < slots; slot++) fill(slot, (first_input >> group_shift) + slot);
        } else {
          for (int slot = 0; slot < slots; slot++) fill(slot, (first_input + slot * slot_inputs) >> group_shift);
        }
      });
    };
    expand(scheme.scale_type, panel.scales, panel.scales + scheme.block_scales_at, scheme.step, scales);
    if (scheme.zero_type == NumberType::kNone) return;
    expand(scheme.zero_type, panel.zeros, panel.scales + scheme.block_zeros_at, 1.f, offsets);
    if (scheme.zeros_are_minimums) return;
    for (int slot = 0; slot < slots; slot++) offsets[slot][0] *= scales[slot][0], offsets[slot][1] *= scales[slot][1];
  }
};

}  // namespace pallasite
