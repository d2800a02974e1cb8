// Products with a weight matrix. Activations are float32. No result depends on the other rows of a batch, or on the
// number of threads.
#pragma once

#include <cstdint>

namespace pallasite {

// The numbers of both enums are those of calls/products.py.
enum class WeightFormat : int32_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  kFp8,
  // Each of the others serves many formats, which a Scheme tells apart.
  kScaledIntegers,
  kScaledIntegerLevels,
  kScaledFp8,
  kScaledFloatLevels,
};
enum class NumberType : int32_t { kNone, kFloat32, kBfloat16, kFloat16, kInt8, kUint8, kE4m3, kE8m0 };

// Where a panel's arrays are, and how they make weights: step * scale * (level - center - zero point) - minimum.
struct Scheme {
  int32_t zeros_at, block_scales_at, block_zeros_at, codes_at;  // in bytes; the scales come first
  int32_t code_bits;                                            // 8 where a table turns codes into bytes
  int32_t center;
  int32_t group_size, block_size;  // powers of two
  NumberType scale_type, zero_type, block_type;
  bool zeros_are_minimums;
  float step;
};

constexpr int kGroup = 32;  // inputs are padded to a multiple of this

// A panel is its scales, its zeros, its blocks' factors, padding to a cache line, and its codes. Each is
// [words, outputs of the panel]: a word holds as many of one output's next inputs as its format packs.
struct PackedMatrix {
  WeightFormat format;
  int64_t outputs, inputs;
  const char* panels;
  int64_t panel_bytes;
  Scheme scheme;
  const float* levels;    // of the sixteen codes, in the formats that have a table
  bool may_round_inputs;  // to bfloat16, for bfloat16 and fp8 weights, where the processor multiplies that faster
};

void matmul(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);

}  // namespace pallasite
