// Quantizing, for the host. Only bindings.cc includes this file.
#pragma once

#include "quantizing.h"

namespace pallasite {

#pragma GCC visibility push(default)
extern "C" void pallasite_quantize_rows(NumberType type, const void* weights, int64_t count, int64_t width, bool to_fp8,
                                        const float* importance, const float* stretches, int64_t num_stretches,
                                        uint8_t* codes, float* scales) {
  quantize_rows({type, weights, count, width}, to_fp8, {importance, stretches, num_stretches}, codes, scales);
}

extern "C" void pallasite_quantize_to_int4(NumberType type, const void* weights, int64_t count, int refits,
                                           uint8_t* codes, uint16_t* scales, uint8_t* zeros) {
  quantize_to_int4({type, weights, count, kGroup}, refits, codes, scales, zeros);
}
#pragma GCC visibility pop

}  // namespace pallasite
