// The sums of a product with integer codes that a Scheme scales. Inputs are rounded to bytes, with a scale for each
// group of each row.
#pragma once

#include "matmul_codes.h"
#include "matmul_scales.h"

namespace pallasite {

// A dot product starts from the bits of kRounder. Read as a float it is then kRounder more than its value, and one
// multiply-add both converts and scales it.
template <int Slots>
struct RoundedInputs {
  int32_t words[kSteps];
  float scale, minus_scaled_rounder;
  int32_t starts[Slots];  // which also take the codes' center out
  float minus_sums[Slots];

  INLINE void fill(const float* x, int64_t count, const Scheme& scheme) {
    const bool for_bytes = scheme.code_bits == 8;
    Ints largest{};
    for (int at = 0; at < kGroup; at += kLanes) {
      const Floats inputs = load_first(x + at, count - at);
      largest = larger(largest, larger(magnitude_bits(inputs), magnitude_bits(for_bytes ? reach_i8(inputs) : inputs)));
    }
    const float full_scale = largest_of_bits(largest) / 127, inverse = full_scale > 0 ? 1 / full_scale : 0;
    scale = full_scale * scheme.step;
    write(&scale, read<int32_t>(&scale) & ~3);  // two bits shorter, so that its product with kRounder is exact
    minus_scaled_rounder = -kRounder * scale;
    for (int slot = 0; slot < Slots; slot++) {
      Ints sums{};
      for (int at = slot * kGroup / Slots; at < (slot + 1) * kGroup / Slots; at += kLanes) {
        const Ints rounded = round_to_ints(load_first(x + at, count - at) * inverse);
        write(words + at / 4, to_bytes(rounded));
        sums += rounded;
      }
      const int32_t sum = sum_lanes(sums);
      starts[slot] = read<uint32_t>(&kRounder) - uint32_t(for_bytes ? kByteBias : scheme.center) * sum;
      minus_sums[slot] = -scale * sum;
    }
  }

  INLINE Floats scaled(Ints dot) const {
    if constexpr (kFusesMultiplyAdd) return fma((Floats)dot, splat(scale), splat(minus_scaled_rounder));
    return ((Floats)dot - kRounder) * scale;
  }
};

// Without VNNI, x86 adds so many steps' products in 16 bits before it widens them. Fewer give the same sums.
constexpr int steps_in_16_bits(int code_bits) { return kSumsNibblesApart && code_bits <= 6 ? 128 >> code_bits : 1; }

// Every row takes the same steps in the same order, however many rows there are.
template <int Slots, bool HasOffsets, int StepsInRun>
struct ScaledSums {
  using Inputs = RoundedInputs<Slots>;

  // A short run's weights fit in registers, and each row finishes it in turn.
  template <int Rows, class Codes>
  static INLINE void add_short_run(const Codes& codes, int64_t group, int first, const Inputs* x,
                                   Ints (&dots)[Rows][2]) {
    Ints sides[2][StepsInRun], inputs[StepsInRun];
    UNROLLED_FOR (int at = 0; at < StepsInRun; at++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) sides[side][at] = in_register(codes(group, first + at, side));
    }
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      UNROLLED_FOR (int at = 0; at < StepsInRun; at++) inputs[at] = splat(x[row].words[first + at]);
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        Ints& dot = dots[row][side];
        if constexpr (StepsInRun == 1) {
          dot = add_dot_i8(dot, sides[side][0], inputs[0]);
        } else {
          const Ints narrow = add_dot_u4(add_dot_u4(Ints{}, sides[side][0], inputs[0]), sides[side][1], inputs[1]);
          dot = in_register(dot + finish_dot_u4(narrow));
        }
      }
    }
  }

  // In a longer one, the registers hold every row's 16-bit sums.
  template <int Rows, class Codes>
  static INLINE void add_long_run(const Codes& codes, int64_t group, int first, const Inputs* x,
                                  Ints (&dots)[Rows][2]) {
    Ints narrow[Rows][2] = {};
    UNROLLED_FOR (int step = first; step < first + StepsInRun; step++) {
      const Ints sides[2] = {in_register(codes(group, step, 0)), in_register(codes(group, step, 1))};
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Ints inputs = splat(x[row].words[step]);
        UNROLLED_FOR (int side = 0; side < 2; side++)
          narrow[row][side] = add_dot_u4(narrow[row][side], sides[side], inputs);
      }
    }
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) dots[at / 2][at % 2] += finish_dot_u4(narrow[at / 2][at % 2]);
  }

  template <int Rows, class Codes>
  static INLINE void add_slot(const Codes& codes, int64_t group, int slot, const GroupScales& own, const Inputs* x,
                              Floats (&sums)[Rows][2]) {
    constexpr bool kHasLongRuns = StepsInRun > 2;
    Ints dots[Rows][2];
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      dots[row][0] = dots[row][1] = kHasLongRuns ? Ints{} : splat(x[row].starts[slot]);
    UNROLLED_FOR (int step = slot * kSteps / Slots; step < (slot + 1) * kSteps / Slots; step += StepsInRun) {
      if constexpr (kHasLongRuns)
        add_long_run(codes, group, step, x, dots);
      else
        add_short_run(codes, group, step, x, dots);
    }
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        const Ints dot = kHasLongRuns ? dots[row][side] + x[row].starts[slot] : dots[row][side];
        sums[row][side] = fma(x[row].scaled(dot), own.scales[side], sums[row][side]);
        if (HasOffsets) sums[row][side] = fma(splat(x[row].minus_sums[slot]), own.offsets[side], sums[row][side]);
      }
    }
  }

  // `x` has `stride` rows for each group, and the codes that belong to `scales` begin at the group `first`.
  template <int Rows, class Codes, class Scales>
  static INLINE void add_groups(const Codes& codes, int64_t first, int groups, const Scales& scales, const Inputs* x,
                                int stride, Prefetcher& prefetcher, uintptr_t bytes_per_group,
                                Floats (&sums)[Rows][2]) {
    NEVER_UNROLLED_FOR (int group = 0; group < groups; group++, x += stride) {
      // Narrow codes have no instructions to spare, even for one row.
      prefetcher.advance<StepsInRun == 1 ? Rows : kTileRows, /*KeepsScales=*/true>(bytes_per_group);
      UNROLLED_FOR (int slot = 0; slot < Slots; slot++)
        add_slot<Rows>(codes, first + group, slot, scales.template of<Slots>(group, slot), x, sums);
    }
  }

  template <int Rows, class Codes>
  NOINLINE static void add_stretch(const Codes& codes, int64_t first, int groups, const Stretch& stretch,
                                   const Inputs* x, int stride, Prefetcher& shared, uintptr_t bytes_per_group,
                                   float* out) {
    Floats sums[Rows][2];
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) sums[at / 2][at % 2] = load(out + at * kLanes);
    Prefetcher prefetcher = shared;
    add_groups(codes, first, groups, stretch, x, stride, prefetcher, bytes_per_group, sums);
    shared = prefetcher;
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) write(out + at * kLanes, sums[at / 2][at % 2]);
  }

  template <class Codes>
  NOINLINE static void multiply_row_by_blocks(const Codes codes, int64_t groups, const Panel& panel, const Inputs* x,
                                              Prefetcher prefetcher, float* out) {
    using Scales = BlockScales<HasOffsets>;
    Floats sums[1][2] = {};
    for (int64_t first = 0; first < groups; first += Scales::kGroups) {
      const Scales scales(panel, first / Scales::kGroups);
      const int count = std::min<int64_t>(Scales::kGroups, groups - first);
      add_groups(codes, first, count, scales, x + first, 1, prefetcher, prefetcher.step_of(1), sums);
    }
    write(out, sums[0][0]), write(out + kLanes, sums[0][1]);
  }

  NOINLINE static void add_rows(const UnpackedCodes& codes, int groups, const Stretch& stretch, const Inputs* x,
                                int rows, Prefetcher& prefetcher, float* sums) {
    const int passes = divide_up(rows, kScaledRows), rows_in_pass = divide_up(rows, passes);
    const uintptr_t bytes_per_group = prefetcher.step_of(passes);
    for (int row = 0; row < rows; row += rows_in_pass) {
      with_rows<kScaledRows>(std::min(rows_in_pass, rows - row), [&](auto count) {
        add_stretch<decltype(count)::value>(codes, 0, groups, stretch, x + row, rows, prefetcher, bytes_per_group,
                                            sums + row * kPanel);
      });
    }
  }
};

template <class Codes, int Slots, bool HasOffsets>
using SumsOf = ScaledSums<Slots, HasOffsets, std::min(steps_in_16_bits(Codes::kBits), kSteps / Slots)>;

}  // namespace pallasite
