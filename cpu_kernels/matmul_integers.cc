// Products with int8 and int4 weights. Inputs are rounded to bytes, with a scale for each group of each row.
#include "byte_products.h"
#include "matmul_loop.h"

#if defined(PALLASITE_AMX)
#include "matmul_int8_tiles.h"
#endif

namespace pallasite {
namespace {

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
    scale = largest_of_bits(largest) / 127;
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
  static constexpr int kBytes = kGroup * kPanel;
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
  static constexpr int kBytes = kGroup * kPanel / 2;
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

template <class Block>
struct IntegerKernel : PanelKernel {
  using Group = typename Block::Group;
  static constexpr int kRows = 64, kSteps = Group::kSteps;

  template <int Rows, class WeightsOf>
  static INLINE void add_rows(const Block& block, WeightsOf weights, const Group* x, float* sums) {
    Ints dots[Rows][2];
    UNROLLED_FOR (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = Block::start(x[row]);
    UNROLLED_FOR (int step = 0; step < kSteps; step++) {
      const Ints sides[2] = {in_register(weights(step, 0)), in_register(weights(step, 1))};
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Ints inputs = splat(x[row].words[Block::input_of(step)]);
        UNROLLED_FOR (int side = 0; side < 2; side++)
          dots[row][side] = Block::add(dots[row][side], sides[side], inputs);
      }
    }
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) {
      write(sums + at * kLanes, block.finish(dots[at / 2][at % 2], x[at / 2], at % 2, load(sums + at * kLanes)));
    }
  }

  // So few rows use each weight as soon as it is unpacked.
  template <int Rows>
  NOINLINE static void multiply_few(const Group* x, int64_t groups, Panel panel, Prefetcher& shared, float* out) {
    alignas(kCacheLine) float sums[Rows * kPanel] = {};
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance();
      const Block block(panel, group);
      add_rows<Rows>(block, [&](int step, int side) { return block.weights(step, side); }, x, sums);
    }
    shared = prefetcher;
    std::copy_n(sums, Rows * kPanel, out);
  }

  // More rows share one unpacking.
  NOINLINE static void multiply_many(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& shared,
                                     float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += rows) {
      prefetcher.advance();
      const Block block(panel, group);
      Ints unpacked[kSteps][2];
      UNROLLED_FOR (int step = 0; step < kSteps; step++)
        unpacked[step][0] = block.weights(step, 0), unpacked[step][1] = block.weights(step, 1);
      const auto weights = [&](int step, int side) { return unpacked[step][side]; };
      int row = 0;
      for (; row + kDotRows <= rows; row += kDotRows) add_rows<kDotRows>(block, weights, x + row, sums + row * kPanel);
      for (; row < rows; row++) add_rows<1>(block, weights, x + row, sums + row * kPanel);
    }
    shared = prefetcher;
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    if (rows > kDotRows) return multiply_many(x, rows, groups, panel, prefetcher, sums);
    with_rows<kDotRows>(rows, [&](auto n) { multiply_few<decltype(n)::value>(x, groups, panel, prefetcher, sums); });
  }
};

// int4 stays on vectors: its scales would take the sums out of the tiles after every group, which is no faster.
#if defined(PALLASITE_AMX)
using Int8Kernel = Int8TileKernel;
#else
using Int8Kernel = IntegerKernel<Int8Block>;
#endif

}  // namespace

void matmul_integers(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  if (weights.format == WeightFormat::kInt8) return matmul_with<Int8Kernel>(x, rows, weights, results);
  matmul_with<IntegerKernel<Int4Block>>(x, rows, weights, results);
}

}  // namespace pallasite
