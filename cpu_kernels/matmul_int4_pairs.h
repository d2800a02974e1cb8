// A prompt's products with int4 weights, by Winograd's inner product, for a core with more adders than multipliers:
//   x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2
// The last two terms serve a whole panel and a whole tile, so half of the multiplications become additions of bytes.
// All of it is exact, and so gives the bits of the plain kernel.
#pragma once

#include "matmul_integer_blocks.h"

namespace pallasite {

struct PairedInt4Kernel : PanelKernel {
  static constexpr int kRows = 64, kRowsAtOnce = 2;
  static constexpr int kFewestRows = 24;  // fewer do not repay the weights' own term
  static constexpr int kPairs = Int4Block::Group::kSteps / 2;
  // A product takes an unsigned byte and a signed one. These move each sum into its range.
  static constexpr int8_t kFirstShift = kLargestInt4Input, kSecondShift = -8;
  static_assert(2 * kFirstShift + 15 <= UINT8_MAX && kGroup == 2 * kLanes);

  using HalfGroup = VectorOf<uint8_t>::Type;
  using AllBytes = VectorOf<uint8_t, sizeof(Ints)>::Type;

  static INLINE Ints every_byte(uint8_t value) { return (Ints)(AllBytes{} + value); }
  static INLINE Ints add_bytes(Ints a, Ints b) { return (Ints)((AllBytes)a + (AllBytes)b); }

  // The first half of a group pairs with the second. Both are shifted.
  struct Group : Int4Block::Group {
    int32_t minus_own_term;

    INLINE void fill(const float* x, int64_t count, const Scheme& scheme) {
      Int4Block::Group::fill(x, count, scheme);
      int8_t *first = reinterpret_cast<int8_t*>(words), *second = first + kLanes;
      const Floats products = (load(first) + float(kFirstShift)) * (load(second) + float(kSecondShift));
      minus_own_term = kLanes * kFirstShift * kSecondShift - int32_t(sum_lanes(products));
      write(words, read<HalfGroup>(words) + uint8_t(kFirstShift));
      write(words + kPairs, read<HalfGroup>(words + kPairs) + uint8_t(kSecondShift));
    }
  };

  struct Codes {
    Ints first[kPairs][2], second[kPairs][2];
    Ints own_term[2] = {};  // what inputs of zero would give

    INLINE explicit Codes(const Int4Block& block) {
      UNROLLED_FOR (int at = 0; at < 2 * kPairs; at++) {
        const int pair = at / 2, side = at % 2;
        first[pair][side] = block.weights(2 * pair, side), second[pair][side] = block.weights(2 * pair + 1, side);
        own_term[side] = add_pair(own_term[side], pair, side, every_byte(kFirstShift), every_byte(kSecondShift));
      }
    }

    INLINE Ints add_pair(Ints dot, int pair, int side, Ints x1, Ints x2) const {
      return add_dot_i8(dot, add_bytes(x1, second[pair][side]), add_bytes(x2, first[pair][side]));
    }
  };

  template <int Rows>
  static INLINE void add_rows(const Int4Block& block, const Codes& codes, const Group* x, float* sums) {
    Ints dots[Rows][2];
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++)
      dots[at / 2][at % 2] = x[at / 2].minus_own_term - codes.own_term[at % 2];
    UNROLLED_FOR (int pair = 0; pair < kPairs; pair++) {
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Ints x1 = splat(x[row].words[pair]), x2 = splat(x[row].words[kPairs + pair]);
        UNROLLED_FOR (int side = 0; side < 2; side++)
          dots[row][side] = codes.add_pair(dots[row][side], pair, side, x1, x2);
      }
    }
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++)
      write(sums + at * kLanes, block.finish(dots[at / 2][at % 2], x[at / 2], at % 2, load(sums + at * kLanes)));
  }

  NOINLINE static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& shared,
                                float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += rows) {
      prefetcher.advance();
      const Int4Block block(panel, group);
      const Codes codes(block);
      int row = 0;
      for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
        add_rows<kRowsAtOnce>(block, codes, x + row, sums + row * kPanel);
      for (; row < rows; row++) add_rows<1>(block, codes, x + row, sums + row * kPanel);
    }
    shared = prefetcher;
  }
};

}  // namespace pallasite
