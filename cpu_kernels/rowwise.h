// Kernels that treat each row of float32 activations alone.
#pragma once

#include <cstdint>

namespace pallasite {

// In the order of NONLINEARITIES in calls/rowwise.py.
enum class Nonlinearity : int32_t { kSilu, kGelu, kGeluTanh, kSigmoid };

// A row of x is `parts` vectors of `width`, each normed alone, and `scale` is as long as a row.
void norm(const float* x, int64_t rows, int64_t parts, int64_t width, const float* scale, const float* bias, float eps,
          bool centered, float* y);

void add_to(float* x, const float* update, int64_t rows, int64_t width);

// `width` counts outputs; a gated row of x is twice as long.
void activate(const float* x, int64_t rows, int64_t width, Nonlinearity function, bool gated, float* y);

// From the gradient of `activate`'s outputs to that of its inputs.
void activate_backward(const float* x, const float* of_y, int64_t rows, int64_t width, Nonlinearity function,
                       bool gated, float* of_x);

}  // namespace pallasite
