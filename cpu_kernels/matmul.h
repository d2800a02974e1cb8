// Products with a weight matrix. Activations are float32. No result depends on the other rows of a batch, or on the
// number of threads.
#pragma once

#include <cstdint>

namespace pallasite {

// The numbers are those of KERNEL_FORMATS in calls/products.py.
enum class WeightFormat : int32_t { kFloat32, kBfloat16, kFloat16, kInt8, kInt4, kFp8 };

constexpr int kGroup = 32;  // inputs are padded to a multiple of this

// A panel is its scales, its zero points, padding to a cache line, and its codes. Each of the three is
// [words, outputs of the panel]: a word holds as many of one output's next inputs as its format packs.
struct PackedMatrix {
  WeightFormat format;
  int64_t outputs, inputs;
  const char* panels;
  int64_t panel_bytes;
};

void matmul(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y);

}  // namespace pallasite
