// y = x @ weights.T, from one row to a whole prefill, straight from the packed weights.
#include "matmul.h"

#include "matmul_streams.h"

namespace pallasite {

int parts_read_together(int64_t rows, const PackedMatrix& weights, const Results& results) {
  const bool has_scheme = weights.format == WeightFormat::kScaledIntegers ||
                          weights.format == WeightFormat::kScaledIntegerLevels ||
                          weights.format == WeightFormat::kScaledFloatLevels;
  return reads_in_streams(rows, weights) && !has_scheme ? kStreams : results.halves();
}

void matmul(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  if (rows == 0) return;
  switch (weights.format) {
    case WeightFormat::kFloat32:
    case WeightFormat::kBfloat16:
    case WeightFormat::kFloat16:
    case WeightFormat::kFp8:
    case WeightFormat::kScaledFp8:
      return matmul_floats(x, rows, weights, results);
    case WeightFormat::kInt8:
    case WeightFormat::kInt4:
      return matmul_integers(x, rows, weights, results);
    case WeightFormat::kScaledIntegers:
    case WeightFormat::kScaledIntegerLevels:
      return matmul_scaled_integers(x, rows, weights, results);
    case WeightFormat::kScaledFloatLevels:
      return matmul_float_levels(x, rows, weights, results);
  }
}

}  // namespace pallasite
