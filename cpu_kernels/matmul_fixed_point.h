// Products in 16-bit integers for AVX2, which multiplies twice as many of those as of floats.
//
// A dot product is at most the product of its vectors' lengths. So each block of inputs is scaled by its length, and
// its sum fits in 32 bits. Sums of integers are exact, so the order within a block does not matter to the bits.
#pragma once

#include <cmath>

#include "byte_products.h"
#include "fixed_point.h"
#include "matmul_scales.h"
#include "matmul_streams.h"
#include "short_products.h"

namespace pallasite {

constexpr int kPairsInOctet = fixed_point::Octet::kInputs / 2, kOctetsInGroup = kGroup / fixed_point::Octet::kInputs;

INLINE Ints repeated_table(const int8_t (&table)[16]) {
  return (Ints)_mm256_broadcastsi128_si256(read<__m128i>(table));
}

// Rounding moves each of a block's numbers by half a step at most.
constexpr int kLengthOfRounding = 8;
static_assert(4 * kLengthOfRounding * kLengthOfRounding == fixed_point::kBlock);

template <int Inputs, int LongestWeights>
struct alignas(sizeof(Ints)) FixedPointInputs {
  static constexpr float kLength = 0.999f * INT32_MAX / (LongestWeights + kLengthOfRounding) - kLengthOfRounding;
  static_assert(kLength < INT16_MAX);

  int32_t pairs[Inputs / 2];
  float scale;
  int32_t octets;

  INLINE void fill(const float* x, int64_t count) {
    count = std::min<int64_t>(count, Inputs);
    octets = round_up(count, kGroup) / fixed_point::Octet::kInputs;
    // Squares are taken of the inputs over their largest, so that none overflows.
    const float largest = std::max(largest_magnitude(x, count), 0x1p-100f), shrink = 1 / largest;
    Floats squares[2] = {};
    for (int at = 0; at < count; at += 2 * kLanes) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        const Floats inputs = load_first(x + at + side * kLanes, count - at - side * kLanes) * shrink;
        squares[side] = fma(inputs, inputs, squares[side]);
      }
    }
    scale = largest * (std::sqrt(std::max(sum_lanes(squares[0] + squares[1]), 1.f)) / kLength);
    const float inverse = 1 / scale;
    const auto rounded = [&](int at) { return round_to_ints(load_first(x + at, count - at) * inverse); };
    for (int at = 0; at < octets * fixed_point::Octet::kInputs; at += 2 * kLanes)
      write(pairs + at / 2, to_shorts(rounded(at), rounded(at + kLanes)));
  }
};

// One block of a panel's weights. `unpack` calls take(pair, side, weights) for each vector of an octet, and `in_order`
// gives one side's outputs out of the two sums of such vectors.
class Bfloat16Block {
 public:
  static constexpr int kInputs = fixed_point::kBlock, kLongest = fixed_point::kLongestBlock;
  static constexpr int kBytesInOctet = 2 * sizeof(fixed_point::Octet);

  INLINE Bfloat16Block(const Panel& panel, int64_t blocks, int64_t block)
      : steps_(reinterpret_cast<const E8m0*>(panel.codes) + block * kPanel),
        octets_(reinterpret_cast<const Octet*>(panel.codes + fixed_point::octets_at(blocks)) +
                block * kInputs / Octet::kInputs * 2) {}

  INLINE Floats steps(int side) const { return load(steps_ + side * kLanes); }
  static INLINE Ints in_order(const Ints (&sums)[2], int side) { return sums[side]; }

  template <class Take>
  INLINE void unpack(int octet, Take take) const {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
      const Octet& codes = octets_[2 * octet + side];
      UNROLLED_FOR (int half = 0; half < 2; half++) {
        const Ints nibbles = (Ints)(codes.nibbles >> 4 * half) & 0x0f0f0f0f;
        const Ints powers = look_up_bytes(repeated_table(fixed_point::kPowers), nibbles);
        const Ints mantissas = (Ints)codes.mantissas[half];
        take(2 * half, side, add_byte_pairs(mantissas, powers & 0x00ff00ff));
        take(2 * half + 1, side, add_byte_pairs(mantissas, powers & ~0x00ff00ff));
      }
    }
  }

 private:
  using Octet = fixed_point::Octet;
  const E8m0* steps_;
  const Octet* octets_;
};

// An e4m3 code is its low nibble's mantissa times its high nibble's signed power of four. That is exact from 1/4 up, of
// the largest code's 448. Smaller codes are rounded to steps of 1/32, which would ruin a row that has no large ones.
class Fp8Block {
 public:
  static constexpr int kInputs = fixed_point::kBlock, kBytesInOctet = fixed_point::Octet::kInputs * kPanel;
  static constexpr int kStepsInOne = 32, kLongest = 480 * kStepsInOne * 2 * kLengthOfRounding;

  // Packing leaves the answer behind the scales.
  static bool suits(const PackedMatrix& weights) {
    return weights.panel(0)[divide_up(weights.inputs, weights.scheme.group_size) * kPanel * sizeof(float)];
  }

  INLINE Fp8Block(const Panel& panel, int64_t, int64_t block) : Fp8Block(panel.codes + block * kInputs * kPanel) {}

  INLINE Floats steps(int) const { return splat(1 / (kStepsInOne * kFp8Scale)); }  // like load(Fp8*)

  // Unpacking takes four outputs from each half of a vector.
  static INLINE Ints in_order(const Ints (&sums)[2], int side) {
    const __m256i first = (__m256i)sums[0], second = (__m256i)sums[1];
    return (Ints)(side ? _mm256_permute2x128_si256(first, second, 0x31)
                       : _mm256_permute2x128_si256(first, second, 0x20));
  }

  template <class Take>
  INLINE void unpack(int octet, Take take) const {
    static constexpr int8_t kMantissas[16] = {32, 36, 40, 44, 48, 52, 56, 60, 64, 72, 80, 88, 96, 104, 112, 120};
    static constexpr int8_t kLowBytes[16] = {1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64, 0, 0, 0, 0};
    static constexpr int8_t kHighBytes[16] = {0, 0, 0, 0, 1, 4, 16, 64, -1, -1, -1, -1, -1, -4, -16, -64};
    UNROLLED_FOR (int pair = 0; pair < kPairsInOctet; pair++) {
      const Ints codes = read<Ints>(codes_ + (octet * kPairsInOctet + pair) * sizeof(Ints));
      const Ints high_nibbles = codes >> 4 & 0x0f0f0f0f;
      const __m256i mantissas = (__m256i)look_up_bytes(repeated_table(kMantissas), codes & 0x0f0f0f0f);
      const __m256i low = (__m256i)look_up_bytes(repeated_table(kLowBytes), high_nibbles);
      const __m256i high = (__m256i)look_up_bytes(repeated_table(kHighBytes), high_nibbles);
      const __m256i zeros{};
      take(pair, 0, (Ints)_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zeros, mantissas), _mm256_unpacklo_epi8(low, high)));
      take(pair, 1, (Ints)_mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zeros, mantissas), _mm256_unpackhi_epi8(low, high)));
    }
  }

 protected:
  INLINE explicit Fp8Block(const char* codes) : codes_(codes) {}

 private:
  const char* codes_;
};

// The same with a float32 scale for each block. Nearly every file that has such scales has one for 128 inputs.
class ScaledFp8Block : public Fp8Block {
 public:
  static constexpr int kInputs = 128;

  INLINE ScaledFp8Block(const Panel& panel, int64_t, int64_t block)
      : Fp8Block(panel.codes + block * kInputs * kPanel),
        scales_(reinterpret_cast<const float*>(panel.scales) + block * kPanel) {}

  INLINE Floats steps(int side) const { return Fp8Block::steps(side) * load(scales_ + side * kLanes); }

 private:
  const float* scales_;
};

template <class Block>
struct FixedPointKernel : PanelKernel {
  static constexpr int kBlock = Block::kInputs;
  using Group = FixedPointInputs<kBlock, Block::kLongest>;
  static constexpr int kRows = 22 * kTileRows, kMostRowsUnbuffered = 4;

  static int64_t groups_in(int64_t inputs) { return divide_up(inputs, kBlock); }

  static void prepare(const float* x, int64_t inputs, const Scheme&, Group* to, int stride) {
    for (int64_t at = 0; at < inputs; at += kBlock, to += stride) to->fill(x + at, inputs - at);
  }

  template <int Rows>
  struct Dots {
    Ints of[Rows][2] = {};

    INLINE void add_octet(const Group* x, const Block& block, int64_t octet) {
      block.unpack(octet, [&](int pair, int side, Ints weights) {
        UNROLLED_FOR (int row = 0; row < Rows; row++)
          of[row][side] = add_dot_i16(of[row][side], weights, splat(x[row].pairs[octet * kPairsInOctet + pair]));
      });
    }

    INLINE void add_to(float* sums, const Group* x, const Block& block) const {
      const Floats steps[2] = {block.steps(0), block.steps(1)};
      UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) {
        const Floats dot = to_floats(Block::in_order(of[at / 2], at % 2)) * x[at / 2].scale;
        write(sums + at * kLanes, fma(dot, steps[at % 2], load(sums + at * kLanes)));
      }
    }
  };

  // So few rows use each weight as soon as it is unpacked.
  template <int Rows>
  NOINLINE static void multiply_few(const Group* x, int64_t blocks, Panel panel, Prefetcher& shared, float* sums) {
    Prefetcher prefetcher = shared;
    for (int64_t index = 0; index < blocks; index++, x += Rows) {
      const Block block(panel, blocks, index);
      const uintptr_t bytes_per_group = prefetcher.step_of(x->octets / kOctetsInGroup);
      Dots<Rows> dots;
      for (int first = 0; first < x->octets; first += kOctetsInGroup) {
        prefetcher.advance<Rows>(bytes_per_group);
        UNROLLED_FOR (int within = 0; within < kOctetsInGroup; within++) dots.add_octet(x, block, first + within);
      }
      dots.add_to(sums, x, block);
    }
    shared = prefetcher;
  }

  NOINLINE static void multiply_streams(const Group* x, int64_t blocks, const StreamPanels& panels, StreamSums& sums) {
    constexpr int kOctetsInBlock = kBlock / fixed_point::Octet::kInputs;
    for (int64_t index = 0; index < blocks; index++, x++) {
      Dots<1> dots[kStreams];
      for (int octet = 0, octets = x->octets; octet < octets; octet++) {
        UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
          fetch_ahead<Block::kBytesInOctet>(panels[stream], index * kOctetsInBlock + octet);
          dots[stream].add_octet(x, Block(panels[stream], blocks, index), octet);
        }
      }
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++)
        dots[stream].add_to(sums[stream], x, Block(panels[stream], blocks, index));
    }
  }

  template <int Rows>
  NOINLINE static void add_unpacked(const Ints (*weights)[2], const Group* x, const Block& block, float* sums) {
    Dots<Rows> dots;
    const char* next_rows = reinterpret_cast<const char*>(x + Rows);
    for (int64_t first = 0, end = x->octets * kPairsInOctet; first < end; first += 2) {
      __builtin_prefetch(next_rows + first * Rows * sizeof(int32_t));
      UNROLLED_FOR (int step = 0; step < 2; step++) {
        const Ints sides[2] = {in_register(weights[first + step][0]), in_register(weights[first + step][1])};
        UNROLLED_FOR (int row = 0; row < Rows; row++) {
          const Ints inputs = splat(x[row].pairs[first + step]);
          UNROLLED_FOR (int side = 0; side < 2; side++)
            dots.of[row][side] = add_dot_i16(dots.of[row][side], sides[side], inputs);
        }
      }
    }
    dots.add_to(sums, x, block);
  }

  // More rows share one unpacking.
  NOINLINE static void multiply_many(const Group* x, int rows, int64_t blocks, Panel panel, Prefetcher& prefetcher,
                                     float* sums) {
    const int tiles = divide_up(rows, kTileRows), tile_rows = divide_up(rows, tiles);
    const uintptr_t bytes_per_pass = prefetcher.step_of(tiles + 1);
    for (int64_t index = 0; index < blocks; index++, x += rows) {
      const Block block(panel, blocks, index);
      Ints unpacked[kBlock / 2][2];
      prefetcher.advance(bytes_per_pass);
      for (int octet = 0, octets = x->octets; octet < octets; octet++) {
        block.unpack(octet,
                     [&](int pair, int side, Ints weights) { unpacked[octet * kPairsInOctet + pair][side] = weights; });
      }
      for (int row = 0; row < rows; row += tile_rows) {
        prefetcher.advance(bytes_per_pass);
        with_rows(std::min(tile_rows, rows - row), [&](auto count) {
          add_unpacked<decltype(count)::value>(unpacked, x + row, block, sums + row * kPanel);
        });
      }
    }
  }

  static void multiply(const Group* x, int rows, int64_t blocks, Panel panel, Prefetcher& prefetcher, float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    if (rows > kMostRowsUnbuffered) return multiply_many(x, rows, blocks, panel, prefetcher, sums);
    with_rows<kMostRowsUnbuffered>(
        rows, [&](auto count) { multiply_few<decltype(count)::value>(x, blocks, panel, prefetcher, sums); });
  }
};

inline Matmul fixed_point_matmul(const PackedMatrix& weights) {
  if (weights.is_fp8()) {
    if (!weights.may_round_inputs || !Fp8Block::suits(weights)) return nullptr;
    if (weights.format == WeightFormat::kFp8) return streamed_matmul_with<FixedPointKernel<Fp8Block>>;
    const bool has_usual_groups = weights.scheme.group_size == ScaledFp8Block::kInputs;
    return has_usual_groups ? streamed_matmul_with<FixedPointKernel<ScaledFp8Block>> : nullptr;
  }
  const bool is_fixed_point = weights.directory().layout == Bfloat16Layout::kFixedPoint;
  return is_fixed_point ? streamed_matmul_with<FixedPointKernel<Bfloat16Block>> : nullptr;
}

}  // namespace pallasite
