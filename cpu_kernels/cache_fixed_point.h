// Pages of integers, laid out as 16-bit products read them.
//
// One KV head of kPanel positions is a row of squares, each of kPanel elements. A square is [inputs / 2, outputs, 2].
// The inputs of keys are their elements, and the inputs of values are their positions.
#pragma once

#include <cmath>

#include "cache.h"
#include "short_products.h"

namespace pallasite {

constexpr int kSquareSize = kPanel * kPanel;

constexpr int place_in_square(int input, int output) { return (input / 2 * kPanel + output) * 2 + input % 2; }

// A dot product is at most the product of its vectors' lengths. With this length, rounding included, it fits in 32
// bits.
constexpr float kLongestHead = 46300, kLargestShort = 32760;
// Values leave room for the softmax weights that multiply them.
constexpr float kLargestValueCode = 8191;
// So that the weights' sum with any values fits in 32 bits, though rounding adds half a step to each.
constexpr float largest_total_of_weights(int positions) { return INT32_MAX / kLargestValueCode - positions; }
constexpr float kFinestWeightStep = 0x1p-100f;

// The finest step for the codes of a query or a key.
INLINE float step_of_head(const float* x, int64_t size) {
  Floats squares{};
  for (int64_t at = 0; at < size; at += kLanes) squares = fma(load(x + at), load(x + at), squares);
  return std::max({std::sqrt(sum_lanes(squares)) / kLongestHead, largest_magnitude(x, size) / kLargestShort, 0x1p-60f});
}

// The step of a 16-bit key or value, in a byte: six bits of exponent and two of mantissa. A token's two such bytes are
// the lowest bits of its key's first sixteen codes. So this cache holds as many tokens as one of float16.
class StepByte {
 public:
  static int at_least(float step) {
    const int byte = divide_up(read<uint32_t>(&step) & 0x7fffffff, 1 << kShift) - (kLeastExponent << 2);
    return byte >= kFirstInfinite ? kNotANumber : std::max(byte, 0);
  }

  // The steps that the lanes' lowest bytes stand for. Each first becomes the low bits of a large float's exponent, so
  // that its own last exponent is that of a NaN.
  static INLINE Floats steps(Ints bytes) { return (Floats)((bytes & 0xff) << kShift | kLargeExponent << 23) * kShrink; }

 private:
  static constexpr int kShift = 21, kLargeExponent = 256 - 64, kFirstInfinite = 252, kNotANumber = 255;
  static constexpr float kShrink = 0x1p-108f;  // steps then run from 2^-43 to 2^20
  static constexpr int kLeastExponent = kLargeExponent - 108;
};

// The key's byte takes the even codes, and the value's the odd ones.
INLINE void round_key(const float* key, int64_t size, int key_byte, int value_byte, int16_t* codes) {
  constexpr int kCodesWithSteps = 16;
  const Floats inverse = 1 / StepByte::steps(splat(key_byte));
  const Ints bytes = select((lane_ids() & 1) == 0, splat(key_byte), splat(value_byte));
  const auto rounded = [&](int64_t at) {
    const Floats exact = load(key + at) * inverse;
    if (at >= kCodesWithSteps) return round_to_ints(exact);
    const Ints last_bits = bytes >> (lane_ids() + int32_t(at)) / 2 & 1;
    return 2 * round_to_ints((exact - to_floats(last_bits)) * 0.5f) + last_bits;
  };
  // A NaN must not saturate, which would change the last bit.
  const auto code = [&](int64_t at) { return rounded(at) << 16 >> 16; };
  for (int64_t at = 0; at < size; at += kPanel) write(codes + at, to_shorts(code(at), code(at + kLanes)));
}

INLINE void round_to_shorts(const float* x, int64_t size, float step, void* codes) {
  const float inverse = 1 / step;
  const auto rounded = [&](int64_t at) { return round_to_ints(load(x + at) * inverse); };
  for (int64_t at = 0; at < size; at += kPanel)
    write(static_cast<int16_t*>(codes) + at, to_shorts(rounded(at), rounded(at + kLanes)));
}

// Adds the products of one pair of each row's inputs with the pairs of a panel's first `Sides` sides.
template <int Rows, int Sides, class Code>
INLINE void add_pair(Ints (&dots)[Rows][Sides], const int32_t* inputs, int64_t row_stride, const Code* panel) {
  Ints sides[Sides];
  UNROLLED_FOR (int side = 0; side < Sides; side++) sides[side] = in_register(load_shorts(panel + side * kPanel));
  UNROLLED_FOR (int row = 0; row < Rows; row++) {
    const Ints own = splat(inputs[row * row_stride]);
    UNROLLED_FOR (int side = 0; side < Sides; side++) dots[row][side] = add_dot_i16(dots[row][side], sides[side], own);
  }
}

// The bytes of a vector of positions, from their place in the first square of the keys: the key's is each lane's
// lowest, and the value's its third.
INLINE Ints step_bytes_of(const int16_t* keys) {
  Ints bytes{};
  UNROLLED_FOR (int bit = 0; bit < 8; bit++)
    bytes |= (load_shorts(keys + place_in_square(2 * bit, 0)) & 0x00010001) << bit;
  return bytes;
}

}  // namespace pallasite
