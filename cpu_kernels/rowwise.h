// Kernels that treat each row of float32 activations alone.
#pragma once

#include <cstdint>

namespace pallasite {

// In the order of NONLINEARITIES in calls/rowwise.py.
enum class Nonlinearity : int32_t { kSilu, kGelu, kGeluTanh, kSigmoid };

struct NormWeights {
  const float *scale, *bias;  // as long as a row
  float eps;
  bool centered;
};

// A row of x is `parts` vectors of `width`, each normed alone.
void norm(const float* x, int64_t rows, int64_t parts, int64_t width, NormWeights weights, float* y);

// Adds `update` to x, and norms the sum.
void add_norm(float* x, const float* update, int64_t rows, int64_t width, NormWeights weights, float* y);

// `width` counts outputs; a gated row of x is twice as long.
void activate(const float* x, int64_t rows, int64_t width, Nonlinearity function, bool gated, float* y);

// From the gradient of `activate`'s outputs to that of its inputs.
void activate_backward(const float* x, const float* of_y, int64_t rows, int64_t width, Nonlinearity function,
                       bool gated, float* of_x);

}  // namespace pallasite
