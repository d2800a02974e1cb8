// y = x @ weights.T, from one row to a whole prefill, straight from the packed weights.
#include "matmul.h"

#include "matmul_loop.h"

namespace pallasite {
namespace {

// ---- Float weights: each output is one chain of multiply-adds over the inputs, in order.

struct Bfloat16Pair {
  int32_t bits;
};

template <class Word, int Rows>
INLINE void add_word(Tile<Rows>& tile, const float* x, const Word* words) {
  if constexpr (std::is_same_v<Word, Bfloat16Pair>) {
    tile.add(x, kGroup, (Floats)(read<Ints>(words) << 16), (Floats)(read<Ints>(words + kLanes) << 16));
    static constexpr int32_t kHighHalf = ~0xffff;
    const bool crowded = 2 * Rows + 6 > kRegisters;  // no register is left for the words or the mask
    const Ints mask = splat(crowded ? *afresh(&kHighHalf) : kHighHalf);
    words = crowded ? afresh(words) : words;
    tile.add(x + 1, kGroup, (Floats)(read<Ints>(words) & mask), (Floats)(read<Ints>(words + kLanes) & mask));
  } else {
    tile.add(x, kGroup, load(words), load(words + kLanes));
  }
}

template <class Word, int InputsPerWord = 1>
struct FloatKernel {
  using Group = FloatGroup;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, const Word* words, Prefetcher& shared,
                                     float* sums) {
    Tile<Rows> tile;
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance();
      TWICE_UNROLLED_FOR (int at = 0; at < kGroup; at += InputsPerWord, words += kPanel) {
        add_word(tile, x->values + at, words);
      }
    }
    shared = prefetcher;
    tile.store(sums, kPanel);
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    const Word* words = reinterpret_cast<const Word*>(panel.codes);
    with_rows(rows, [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, words, prefetcher, sums); });
  }
};

// ---- Integer weights: inputs are rounded to bytes, with a scale for each group of each row.

template <bool ForBytes>
struct RoundedGroup {
  static constexpr int kSteps = kGroup / 4;
  int32_t words[kSteps];  // four inputs each
  float scale;
  float zero_weight;  // what one step of an int4 zero point adds to the group's product
  int32_t minus_128_sums;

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
    zero_weight = scale * sum / -16;
    minus_128_sums = -128 * sum;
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
struct IntegerKernel {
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

}  // namespace

void matmul(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y) {
  if (rows == 0) return;
  switch (weights.format) {
    case WeightFormat::kFloat32:
      return matmul_with<FloatKernel<float>>(x, rows, weights, bias, y);
    case WeightFormat::kBfloat16:
      return matmul_with<FloatKernel<Bfloat16Pair, 2>>(x, rows, weights, bias, y);
    case WeightFormat::kFloat16:
      return matmul_with<FloatKernel<Half>>(x, rows, weights, bias, y);
    case WeightFormat::kFp8:
      return matmul_with<FloatKernel<Fp8>>(x, rows, weights, bias, y);
    case WeightFormat::kInt8:
      return matmul_with<IntegerKernel<Int8Block>>(x, rows, weights, bias, y);
    case WeightFormat::kInt4:
      return matmul_with<IntegerKernel<Int4Block>>(x, rows, weights, bias, y);
    case WeightFormat::kScaledIntegers:
    case WeightFormat::kScaledIntegerLevels:
      return matmul_scaled_integers(x, rows, weights, bias, y);
    case WeightFormat::kScaledFp8:
    case WeightFormat::kScaledFloatLevels:
      return matmul_scaled_floats(x, rows, weights, bias, y);
  }
}

}  // namespace pallasite
