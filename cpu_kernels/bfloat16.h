// Numbers as bfloat16, for the builds that multiply it.
#pragma once

#include "vector_math.h"
#include "x86_instructions.h"

namespace pallasite {

// Rounds to the nearest, and keeps the order.
INLINE Ints to_bfloat16(Floats first, Floats second) { return (Ints)_mm512_cvtne2ps_pbh(second, first); }

// A float is its leading bfloat16, plus a rest that a second bfloat16 holds to eight more bits.
INLINE Floats leading_part(Floats x) { return (Floats)(((Ints)x + 0x8000) & ~0xffff); }

// Adds the products of one pair of inputs of each row, out of the vector of them in `x`, with a panel's two sides.
template <int Rows>
INLINE void add_pairs(Tile<Rows>& tile, const void* x, int pair, Ints left, Ints right) {
  UNROLLED_FOR (int row = 0; row < Rows; row++) {
    const Ints inputs = splat(static_cast<const int32_t*>(x)[row * kLanes + pair]);
    tile.sums[row][0] = add_pair_products(tile.sums[row][0], left, inputs);
    tile.sums[row][1] = add_pair_products(tile.sums[row][1], right, inputs);
  }
}

}  // namespace pallasite
