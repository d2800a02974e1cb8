// LoRA adapters beside one matrix: each row takes the term of its own adapter.
#pragma once

#include <cstdint>

namespace pallasite {

// The matrix's outputs are fused from `parts`, each of which has its own A and its own columns of B.
struct LowRankFactors {
  bool is_half;              // the factors are float16, and not float32
  const void* a;             // [slots, experts, parts, max_rank, inputs]
  const void* b;             // [slots, experts, max_rank, outputs]
  const int32_t* ranks;      // [slots, parts]; nothing past a rank is read
  const int32_t* part_ends;  // [parts], among the outputs
  int64_t slots, experts, parts, max_rank, inputs, outputs;
};

// y += B A x, for each row whose slot is not negative. A row's bits depend on neither its slot nor the other rows.
// With `group_sizes`, the rows are sorted by expert, and that says how many each has.
void add_low_rank(const float* x, int64_t rows, const int32_t* row_slots, const int32_t* group_sizes,
                  const LowRankFactors& factors, float* y);

}  // namespace pallasite
