// A layout of bfloat16 weights that x86 turns into 16-bit integers with few instructions, and multiplies as such.
//
// Each block of an output's inputs has a step, which is a power of two. A weight is its byte of mantissa, times the
// signed power of two that its nibble names, in steps. That is exact from 128 steps up. The few in a hundred that are
// smaller are rounded to whole steps for products, and also listed whole behind the panels, where no product reads.
#pragma once

#include "bfloat16_packing.h"

namespace pallasite::fixed_point {

constexpr int kBlock = 256;  // inputs

// A nibble is a sign and one of these. Zero marks a weight that is listed.
constexpr int8_t kPowers[16] = {1, 1, 2, 4, 8, 16, 32, 64, -1, -1, -2, -4, -8, -16, -32, -64};
constexpr int kSignOfNibble = 8, kSmallestExact = 128, kLargest = 255 * 64;
constexpr int kLongestBlock = 1 << 16;  // as a vector of steps, before rounding

// Eight inputs of a vector's worth of outputs. The bytes of a lane belong to inputs 0, 2, 1 and 3 of four, so that its
// even bytes make one pair and its odd bytes the next.
struct Octet {
  static constexpr int kInputs = 8;
  Pairs mantissas[2];
  Pairs nibbles;  // the first four inputs have the low ones

  static constexpr int byte_of(int input) { return input % 2 * 2 + input / 2 % 2; }
};

// A panel is its steps' exponents as [block, output], padding to a cache line, and its octets as [inputs / 8, side].
constexpr int64_t octets_at(int64_t blocks) { return round_up(blocks * kPanel, kCacheLine); }

// Declines a matrix with weights that are not finite, or with so many small ones that their list has no room.
bool try_to_pack(Rows matrix, char* packed);
void read_row(const char* packed, int64_t outputs, int64_t inputs, int64_t output, Bfloat16* row);

}  // namespace pallasite::fixed_point
