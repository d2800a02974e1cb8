// Matrices of bfloat16. Decoding takes as long as reading them, so x86 builds lay most out in twelve bits a weight.
//
// A matrix that suits none of its build's layouts keeps all sixteen. Every matrix has room for that, so no shape
// depends on the weights, and every layout gives them back bit for bit.
#pragma once

#include "matmul.h"
#include "simd.h"

namespace pallasite {

// On other builds a core may read memory faster than it could expand the weights.
#if defined(PALLASITE_AVX512)
constexpr bool kHasCompactLayout = true;
#else
constexpr bool kHasCompactLayout = false;
#endif

// Whether a matrix that suits a layout takes twelve bits. `may_round` is that of the products to come.
bool shrinks_bfloat16(bool may_round);
// `weights` is [outputs, inputs].
void pack_bfloat16(const Bfloat16* weights, int64_t outputs, int64_t inputs, bool may_round, char* packed);
// An id outside the matrix gives its nearest row.
void read_bfloat16_rows(const char* packed, int64_t outputs, int64_t inputs, const int32_t* ids, int64_t count,
                        Bfloat16* rows);

}  // namespace pallasite
