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

// By side. A weight is its scale times its level, less its offset.
struct GroupScales {
  Floats scales[2], offsets[2];
};

// The scales and offsets of a stretch of a panel's inputs, expanded once for all the rows.
class Stretch {
 public:
  static constexpr int kMostScales = 16;  // memory rests while they are read, so more would cost a Zen 5 time
  static int most_groups(const Scheme& scheme) { return kMostScales * scheme.group_size / kGroup; }  // of kGroup inputs

  explicit Stretch(const Scheme& scheme) : shift_(__builtin_ctz(scheme.group_size)) {}

  // A kernel's group has a slot for each of the Scheme's groups that it meets.
  template <int Slots>
  INLINE const GroupScales& of(int group, int slot) const {
    return groups_[Slots > 1 ? group * Slots + slot : group * kGroup >> shift_];
  }

  // `first_input` begins a group of the Scheme.
  NOINLINE void read(const Panel& panel, int64_t first_input, int inputs) {
    const Scheme& scheme = *panel.scheme;
    const int64_t first = first_input >> shift_, end = first + ((inputs - 1) >> shift_) + 1;
    expand<&GroupScales::scales>(scheme, scheme.scale_type, panel.scales, panel.scales + scheme.block_scales_at, first,
                                 end);
    if (scheme.zero_type == NumberType::kNone) return;
    expand<&GroupScales::offsets>(scheme, scheme.zero_type, panel.zeros, panel.scales + scheme.block_zeros_at, first,
                                  end);
    if (scheme.zeros_are_minimums) return;
    for (GroupScales* group = groups_; group < groups_ + (end - first); group++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) group->offsets[side] *= group->scales[side];
    }
  }

 private:
  template <auto Part>
  INLINE void expand(const Scheme& scheme, NumberType type, const void* by_group, const char* by_block, int64_t first,
                     int64_t end) {
    GroupScales* to = groups_;
    with_numbers(type, by_group, [&](auto numbers, float unit) INLINE_LAMBDA {
      const auto fill = [&](int64_t from, int64_t until, Floats left, Floats right) INLINE_LAMBDA {
        TWICE_UNROLLED_FOR (auto at = numbers + from * kPanel; at < numbers + until * kPanel; at += kPanel, to++)
          (to->*Part)[0] = load(at) * left, (to->*Part)[1] = load(at + kLanes) * right;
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

  GroupScales groups_[kMostScales];
  int shift_;
};

// The same for one block of a GGUF type that has blocks, each expanded only as it is used. That spares a lone row the
// stores and the pauses of a Stretch.
template <bool HasMinimums>
class BlockScales {
 public:
  static constexpr int kGroups = 8;  // of kGroup inputs
  static constexpr bool kHasOffsets = HasMinimums;

  static bool suits(const Scheme& scheme) {
    const bool has_blocks = scheme.block_type == NumberType::kFloat16 && scheme.block_size == kGroups * kGroup;
    if (!has_blocks || scheme.group_size > kGroup) return false;
    if (!HasMinimums) return scheme.scale_type == NumberType::kInt8 && scheme.zero_type == NumberType::kNone;
    return scheme.scale_type == NumberType::kUint8 && scheme.zero_type == NumberType::kUint8 &&
           scheme.zeros_are_minimums;
  }

  BlockScales() = default;
  INLINE BlockScales(const Panel& panel, int64_t block)
      : scales_(reinterpret_cast<const Scale*>(panel.scales)), minimums_(panel.zeros), first_group_(block * kGroups) {
    const auto factors = [&](int start, int side) {
      return load(reinterpret_cast<const Half*>(panel.scales + start) + block * kPanel + side * kLanes);
    };
    UNROLLED_FOR (int side = 0; side < 2; side++) {
      factors_.scales[side] = factors(panel.scheme->block_scales_at, side);
      if (HasMinimums) factors_.offsets[side] = factors(panel.scheme->block_zeros_at, side);
    }
  }

  template <int Slots>
  INLINE GroupScales of(int group, int slot) const {
    const int64_t at = ((first_group_ + group) * Slots + slot) * kPanel;
    GroupScales expanded = factors_;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
      expanded.scales[side] *= load(scales_ + at + side * kLanes);
      if (HasMinimums) expanded.offsets[side] *= load(minimums_ + at + side * kLanes);
    }
    return expanded;
  }

 private:
  using Scale = std::conditional_t<HasMinimums, uint8_t, int8_t>;

  const Scale* scales_;
  const uint8_t* minimums_;
  int64_t first_group_;
  GroupScales factors_ = {};
};

// The same for a format with no blocks. Only scales in fp8 have a factor: NVFP4's, for the whole row.
template <NumberType Type, bool HasZeroPoints = false>
class PlainScales {
 public:
  static constexpr int kGroups = 8;  // of kGroup inputs
  static constexpr bool kHasOffsets = HasZeroPoints;

  static bool suits(const Scheme& scheme) {
    const NumberType zero_type = HasZeroPoints ? NumberType::kUint8 : NumberType::kNone;
    const NumberType factor_type = kHasFactor ? NumberType::kFloat32 : NumberType::kNone;
    return scheme.scale_type == Type && scheme.zero_type == zero_type && !scheme.zeros_are_minimums &&
           scheme.block_type == factor_type && scheme.block_size == kWholeRow;
  }

  PlainScales() = default;
  INLINE PlainScales(const Panel& panel, int64_t block)
      : scales_(panel.scales),
        zeros_(panel.zeros),
        first_group_(block * kGroups),
        shift_(__builtin_ctz(divide_up(panel.scheme->group_size, kGroup))) {
    if (!kHasFactor) return;
    const float* factors = reinterpret_cast<const float*>(panel.scales + panel.scheme->block_scales_at);
    UNROLLED_FOR (int side = 0; side < 2; side++) factors_[side] = load(factors + side * kLanes) * kFp8Scale;
  }

  template <int Slots>
  INLINE GroupScales of(int group, int slot) const {
    const int64_t at = (Slots > 1 ? (first_group_ + group) * Slots + slot : (first_group_ + group) >> shift_) * kPanel;
    GroupScales expanded;
    with_numbers(Type, scales_, [&](auto scales, float) INLINE_LAMBDA {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        expanded.scales[side] = load(scales + at + side * kLanes);
        if (kHasFactor) expanded.scales[side] *= factors_[side];
        if (HasZeroPoints) expanded.offsets[side] = load(zeros_ + at + side * kLanes) * expanded.scales[side];
      }
    });
    return expanded;
  }

 private:
  static constexpr bool kHasFactor = Type == NumberType::kE4m3;

  const char* scales_;
  const uint8_t* zeros_;
  int64_t first_group_;
  int shift_;
  Floats factors_[2];
};

}  // namespace pallasite
