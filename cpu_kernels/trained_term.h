// An adapter's low-rank term and its gradients, for training. Both passes add to the frozen matrix's result in place.
#pragma once

#include <cstdint>

#include "dense_products.h"

namespace pallasite {

struct TrainedTerm {
  int64_t rows, inputs, rank, outputs;
  View x;  // [rows, inputs]
  View a;  // [rank, inputs]
  View b;  // [outputs, rank]
  float scale;
};

struct TermGradients {
  View x, a, b;
};

// narrow = x @ a.T, and y += scale * narrow @ b.T
void add_trained_term(const TrainedTerm& term, View narrow, View y);

// Adds to the gradient of x, and writes the other two.
void trained_term_backward(const TrainedTerm& term, View narrow, View of_y, TermGradients out);

}  // namespace pallasite
