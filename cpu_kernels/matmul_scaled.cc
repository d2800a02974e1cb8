// Products with the formats that a Scheme describes: codes of any width, with a scale for each group of inputs.
#include "matmul_scaled_streams.h"
#include "matmul_scaled_sums.h"

namespace pallasite {
namespace {

// ---- Integer products.

template <class Codes, int Slots, bool HasOffsets>
struct IntegerKernel : PanelKernel {
  using Group = RoundedInputs<Slots>;
  using Sums = SumsOf<Codes, Slots, HasOffsets>;
  static constexpr int kRows = 16 * kScaledRows;

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    prefetcher.keep_scales(panel.end, panel.codes - panel.scales);  // the next panel's
    const Codes codes(panel);
    if (rows == 1 && BlockScales<HasOffsets>::suits(*panel.scheme))
      return Sums::multiply_row_by_blocks(codes, groups, panel, x, prefetcher, sums);

    std::fill_n(sums, rows * kPanel, 0.f);
    const int most = rows == 1 ? Stretch::most_groups(*panel.scheme) : UnpackedCodes::kMostGroups;
    static_assert(UnpackedCodes::kMostGroups * Slots <= Stretch::kMostScales);
    Stretch stretch(*panel.scheme);
    UnpackedCodes unpacked;
    for (int64_t first = 0; first < groups; first += most, x += most * rows) {
      const int count = std::min<int64_t>(most, groups - first);
      stretch.read(panel, first * kGroup, count * kGroup);
      if (rows == 1) {  // it uses each weight as soon as that is unpacked
        Sums::template add_stretch<1>(codes, first, count, stretch, x, 1, prefetcher, prefetcher.step_of(1), sums);
      } else {
        unpacked.fill(codes, first, count);
        Sums::add_rows(unpacked, count, stretch, x, rows, prefetcher, sums);
      }
    }
  }
};

template <class Codes, bool HasOffsets>
Matmul for_group_size(const Scheme& scheme) {
  return scheme.group_size < kGroup ? matmul_with<IntegerKernel<Codes, 2, HasOffsets>>
                                    : matmul_with<IntegerKernel<Codes, 1, HasOffsets>>;
}

template <class Codes>
Matmul for_scales(const Scheme& scheme) {
  const bool has_offsets = scheme.zero_type != NumberType::kNone;
  return has_offsets ? for_group_size<Codes, true>(scheme) : for_group_size<Codes, false>(scheme);
}

Matmul integer_matmul(WeightFormat format, const Scheme& scheme) {
  if (format == WeightFormat::kScaledIntegerLevels) {
    if (scheme.code_bits == 5) return for_group_size<IntegerLevels<5>, false>(scheme);
    if (scheme.code_bits == 6) return for_group_size<IntegerLevels<6>, false>(scheme);
    return for_group_size<IntegerLevels<8>, false>(scheme);
  }
  switch (scheme.code_bits) {
    case 2:
      return for_scales<Fields<2>>(scheme);
    case 3:
      return for_scales<Fields<3>>(scheme);
    case 4:
      return for_scales<Fields<4>>(scheme);
    case 5:
      return for_scales<Fields<5>>(scheme);
    case 6:
      return for_scales<Fields<6>>(scheme);
    default:
      return for_scales<SignedBytes>(scheme);
  }
}

// ---- Float products, for levels that are no small integers. Each output is one chain of multiply-adds.

INLINE Floats level_of(const Panel& panel, int64_t group, int input, int side) {
  const Ints word = read<Ints>(panel.codes + ((group * 4 + input / 4 % 4) * 2 + side) * sizeof(Ints));
  return look_up_floats(panel.levels, word >> (input % 4 * 8 + input / 16 * 4));
}

struct FloatLevelsKernel : PanelKernel {
  using Group = FloatGroup;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    Tile<Rows> tile;
    Stretch stretch(*panel.scheme);
    const int most = Stretch::most_groups(*panel.scheme);
    for (int64_t first = 0; first < groups; first += most) {
      const int count = std::min<int64_t>(most, groups - first);
      stretch.read(panel, first * kGroup, count * kGroup);
      for (int group = 0; group < count; group++, x += Rows) {
        prefetcher.advance();
        const auto [left, right] = stretch.of<1>(group, 0).scales;
        for (int quad = 0; quad < kGroup; quad += 4) {
          UNROLLED_FOR (int input = quad; input < quad + 4; input++) {
            tile.add(x->values + input, kGroup, level_of(panel, first + group, input, 0) * left,
                     level_of(panel, first + group, input, 1) * right);
          }
        }
      }
    }
    tile.store(sums, kPanel);
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    with_rows(rows, [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, panel, prefetcher, sums); });
  }
};

}  // namespace

bool has_scaled_streams(const PackedMatrix& weights) { return streamed_scaled_matmul(weights); }

void matmul_scaled_integers(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  const Matmul in_streams = reads_in_streams(rows, weights) ? streamed_scaled_matmul(weights) : nullptr;
  (in_streams ? in_streams : integer_matmul(weights.format, weights.scheme))(x, rows, weights, results);
}

void matmul_float_levels(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  matmul_with<FloatLevelsKernel>(x, rows, weights, results);
}

}  // namespace pallasite
