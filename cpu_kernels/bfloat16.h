// Numbers as bfloat16, for the builds that multiply it.
#pragma once

#include "simd.h"

namespace pallasite {

// Rounds to the nearest, and keeps the order.
INLINE Ints to_bfloat16(Floats first, Floats second) { return (Ints)_mm512_cvtne2ps_pbh(second, first); }

// A float is its leading bfloat16, plus a rest that a second bfloat16 holds to eight more bits.
INLINE Floats leading_part(Floats x) { return (Floats)(((Ints)x + 0x8000) & ~0xffff); }

}  // namespace pallasite
