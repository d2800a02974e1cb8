// A block's sums by the identity of matmul_int4_pairs.h, for a core with as many pipes that only add as pipes that
// multiply. Two rows in three take it, which keeps both kinds busy. The terms may wrap around, but their sum does not,
// so the bits are those of PlainSums.
#pragma once

#include "matmul_fixed_point_blocks.h"

namespace pallasite {

// The x1 and x2 of the identity are each even pair of inputs and the pair after it.
template <class Block>
class PairedSums {
 public:
  struct Group : InputsOf<Block> {
    int32_t minus_own_term;

    INLINE void fill(const float* x, int64_t count) {
      using TwoPairs = VectorOf<uint64_t, kLanes / 2>::Type;
      InputsOf<Block>::fill(x, count);
      Ints terms{};
      for (int at = 0; at < this->octets * kPairsInOctet; at += kLanes) {
        const TwoPairs inputs = read<TwoPairs>(this->pairs + at);
        terms = add_dot_i16(terms, (Ints)inputs, (Ints)(inputs >> 32));
      }
      minus_own_term = -sum_lanes(terms);
    }
  };

  INLINE void see(const WeightPair* octet) {
    UNROLLED_FOR (int first = 0; first < kPairsInOctet; first += 2) {
      UNROLLED_FOR (int side = 0; side < 2; side++)
        own_terms_[side] += (Pairs)add_dot_i16(Ints{}, octet[first][side], octet[first + 1][side]);
    }
  }

  template <int Rows>
  INLINE BlockDots<Rows> start(const Group* x) const {
    BlockDots<Rows> dots;
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        if (is_paired(row)) dots.of[row][side] = (Ints)(uint32_t(x[row].minus_own_term) - own_terms_[side]);
      }
    }
    return dots;
  }

  template <int Rows>
  static INLINE void add_two_pairs(BlockDots<Rows>& dots, const WeightPair* weights, const Group* x, int64_t first) {
    const Ints w1[2] = {weights[first][0], weights[first][1]}, w2[2] = {weights[first + 1][0], weights[first + 1][1]};
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const Ints x1 = splat(x[row].pairs[first]), x2 = splat(x[row].pairs[first + 1]);
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        Ints& dot = dots.of[row][side];
        dot = is_paired(row) ? add_dot_i16(dot, add_shorts(x1, w2[side]), add_shorts(x2, w1[side]))
                             : add_dot_i16(add_dot_i16(dot, w1[side], x1), w2[side], x2);
      }
    }
  }

 private:
  static constexpr bool is_paired(int row) { return row % 3 != 1; }
  static INLINE Ints add_shorts(Ints a, Ints b) { return (Ints)((WideShorts)a + (WideShorts)b); }

  Pairs own_terms_[2] = {};  // of the weights; unsigned, since they wrap around
};

}  // namespace pallasite
