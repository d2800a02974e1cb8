// y = x @ weights.T, from one row to a whole prefill, straight from the packed weights.
#include "matmul.h"

#include <algorithm>

#include "matmul_streams.h"

namespace pallasite {

int parts_read_together(int64_t rows, const PackedMatrix& weights, const Results& results) {
  const bool has_scheme = weights.format == WeightFormat::kScaledIntegers ||
                          weights.format == WeightFormat::kScaledIntegerLevels ||
                          weights.format == WeightFormat::kScaledFloatLevels;
  const bool has_streams = reads_in_streams(rows, weights) && (!has_scheme || has_scaled_streams(weights));
  return has_streams ? kStreams : results.halves();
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

// Threads take microseconds to start on a matrix together and to meet at its end, which is much of a small expert's
// time. So each thread takes whole experts, unless one has so much work that the others would have to wait for it.
void matmul_each(ExpertProduct* first, ExpertProduct* end) {
  constexpr int64_t kMostWeightsForOneThread = 4 << 20, kRowsAsFastAsOne = 4, kFewestExpertsOfThread = 4;
  const int64_t threads = thread_count();
  int64_t all_rows = 0;
  for (const ExpertProduct* product = first; product < end; product++) all_rows += product->rows;
  const int64_t most_rows = std::max(kRowsAsFastAsOne, all_rows / (kFewestExpertsOfThread * threads));
  const ExpertProduct* first_large = std::partition(first, end, [&](const ExpertProduct& product) {
    return product.rows <= most_rows && product.weights.outputs * product.weights.inputs <= kMostWeightsForOneThread;
  });

  const auto multiply = [&](int64_t at) { matmul(first[at].x, first[at].rows, first[at].weights, {first[at].y}); };
  const int64_t taken_whole = (first_large - first) / threads * threads;
  parallel_for(taken_whole, multiply);
  for (int64_t at = taken_whole; at < end - first; at++) multiply(at);
}

}  // namespace pallasite
