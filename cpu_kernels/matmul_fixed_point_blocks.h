// One block of the inputs and of the weights of a product in 16-bit integers.
//
// A dot product is at most the product of its vectors' lengths. So each block of inputs is scaled by its length, and
// its sum fits in 32 bits. Sums of integers are exact, so the order within a block does not matter to the bits.
#pragma once

#include <cmath>

#include "byte_products.h"
#include "fixed_point.h"
#include "matmul_loop.h"
#include "matmul_scales.h"
#include "short_products.h"

namespace pallasite {

constexpr int kPairsInOctet = fixed_point::Octet::kInputs / 2, kOctetsInGroup = kGroup / fixed_point::Octet::kInputs;

// Rounding moves each of a block's numbers by half a step at most.
constexpr int kLengthOfRounding = 8;
static_assert(4 * kLengthOfRounding * kLengthOfRounding == fixed_point::kBlock);

// The build that uses matmul_fixed_point_pairs.h leaves room in 16 bits for the sum of an input and a weight.
#if defined(PALLASITE_BF16)
constexpr int kLargestInput = INT16_MAX - fixed_point::kLargest - 1;
#else
constexpr int kLargestInput = INT16_MAX;
#endif

template <int Inputs, int LongestWeights>
struct alignas(32) FixedPointInputs {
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
    const float length = std::sqrt(std::max(sum_lanes(squares[0] + squares[1]), 1.f));
    scale = largest * std::max(length / kLength, 1.f / kLargestInput);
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
  static_assert(480 * kStepsInOne <= fixed_point::kLargest);

  // Packing leaves the answer behind the scales.
  static bool suits(const PackedMatrix& weights) {
    return weights.panel(0)[divide_up(weights.inputs, weights.scheme.group_size) * kPanel * sizeof(float)];
  }

  INLINE Fp8Block(const Panel& panel, int64_t, int64_t block) : Fp8Block(panel.codes + block * kInputs * kPanel) {}

  INLINE Floats steps(int) const { return splat(1 / (kStepsInOne * kFp8Scale)); }  // like load(Fp8*)

  static INLINE Ints in_order(const Ints (&sums)[2], int side) { return interleave_quads(sums[0], sums[1], side); }

  template <class Take>
  INLINE void unpack(int octet, Take take) const {
    static constexpr int8_t kMantissas[16] = {32, 36, 40, 44, 48, 52, 56, 60, 64, 72, 80, 88, 96, 104, 112, 120};
    static constexpr int8_t kLowBytes[16] = {1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64, 0, 0, 0, 0};
    static constexpr int8_t kHighBytes[16] = {0, 0, 0, 0, 1, 4, 16, 64, -1, -1, -1, -1, -1, -4, -16, -64};
    UNROLLED_FOR (int pair = 0; pair < kPairsInOctet; pair++) {
      const Ints codes = read<Ints>(codes_ + (octet * kPairsInOctet + pair) * sizeof(Ints));
      const Ints high_nibbles = codes >> 4 & 0x0f0f0f0f;
      const Ints mantissas = look_up_bytes(repeated_table(kMantissas), codes & 0x0f0f0f0f);
      const Ints low = look_up_bytes(repeated_table(kLowBytes), high_nibbles);
      const Ints high = look_up_bytes(repeated_table(kHighBytes), high_nibbles);
      UNROLLED_FOR (int side = 0; side < 2; side++)
        take(pair, side, multiply_fractions(join_bytes(Ints{}, mantissas, side), join_bytes(low, high, side)));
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
using InputsOf = FixedPointInputs<Block::kInputs, Block::kLongest>;
template <class Block>
constexpr int kOctetsIn = Block::kInputs / fixed_point::Octet::kInputs;
using WeightPair = Ints[2];  // the unpacked weights of two inputs, by side

// The sums of a few rows over one block.
template <int Rows>
struct BlockDots {
  Ints of[Rows][2] = {};

  template <class Group, class Block>
  INLINE void add_octet(const Group* x, const Block& block, int64_t octet) {
    block.unpack(octet, [&](int pair, int side, Ints weights) {
      UNROLLED_FOR (int row = 0; row < Rows; row++)
        of[row][side] = add_dot_i16(of[row][side], weights, splat(x[row].pairs[octet * kPairsInOctet + pair]));
    });
  }

  template <class Group, class Block>
  INLINE void add_to(float* sums, const Group* x, const Block& block) const {
    const Floats steps[2] = {block.steps(0), block.steps(1)};
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        float* sum = sums + row * kPanel + side * kLanes;
        write(sum, fma(to_floats(Block::in_order(of[row], side)) * x[row].scale, steps[side], load(sum)));
      }
    }
  }
};

}  // namespace pallasite
