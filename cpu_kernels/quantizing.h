// Rounds float weights to int8, fp8 or int4 as model/formats/rounding.py does, which is their reference. A load then
// compiles no program to round them. Both run on the calling thread.
#pragma once

#include "matmul.h"

namespace pallasite {

struct FloatRows {
  NumberType type;
  const void* weights;  // [count, width]
  int64_t count, width;
};

// Each stretch of a row's scale is tried, and the one with the least error, weighted by the inputs' importance, wins.
struct ScaleSearch {
  const float *importance, *stretches;
  int64_t num_stretches;  // zero for no search
};

void quantize_rows(FloatRows rows, bool to_fp8, ScaleSearch search, uint8_t* codes, float* scales);
// Each row is one group.
void quantize_to_int4(FloatRows groups, int refits, uint8_t* codes, uint16_t* scales, uint8_t* zeros);

}  // namespace pallasite
