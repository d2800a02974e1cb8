// Norms and activations. They are native because XLA's order of summing, and its use of threads, vary with the bucket.
#include "rowwise.h"

#include <cmath>

#include "nonlinearity.h"
#include "threads.h"

namespace pallasite {
namespace {

constexpr int kFloatsAhead = 384;

template <class Term>
INLINE float mean_of(const float* x, int64_t width, Term term) {
  Floats sums{};
  for (int64_t at = 0; at < width; at += kLanes) {
    sums += select(lane_ids() < int32_t(width - at), term(load_first(x + at, width - at)), Floats{});
  }
  return sum_lanes(sums) / width;
}

struct Tangent {
  Floats value, slope;
};

// Of x * sigmoid(u), given the slope of u.
INLINE Tangent self_gated(Floats x, Floats u, Floats u_slope) {
  const Floats gate = sigmoid(u);
  return {x * gate, fma(x * gate * (1.f - gate), u_slope, gate)};
}

INLINE Tangent tangent_of(Nonlinearity function, Floats x) {
  switch (function) {
    case Nonlinearity::kSilu:
      return self_gated(x, x, splat(1.f));
    case Nonlinearity::kGelu: {
      const Floats below = normal_cdf(x), density = 0.39894228f * exp(-0.5f * x * x);
      return {x * below, fma(x, density, below)};
    }
    case Nonlinearity::kSigmoid: {
      const Floats value = sigmoid(x);
      return {value, value * (1.f - value)};
    }
    default: {
      const Floats bend = 0.044715f * x * x;
      return self_gated(x, 1.59576912f * fma(bend, x, x), 1.59576912f * (3.f * bend + 1.f));
    }
  }
}

INLINE void norm_vector(const float* x, int64_t width, NormWeights weights, float* y) {
  const float mean = weights.centered ? mean_of(x, width, [](Floats v) { return v; }) : 0;
  const float variance = mean_of(x, width, [&](Floats v) { return (v - mean) * (v - mean); });
  const float inverse = 1 / std::sqrt(variance + weights.eps);
  for (int64_t at = 0; at < width; at += kLanes) {
    const int64_t left = width - at;
    const Floats normed = (load_first(x + at, left) - mean) * inverse;
    const Floats shift = weights.bias ? load_first(weights.bias + at, left) : Floats{};
    store_first(y + at, fma(normed, load_first(weights.scale + at, left), shift), left);
  }
}

}  // namespace

void norm(const float* x, int64_t rows, int64_t parts, int64_t width, NormWeights weights, float* y) {
  parallel_rows(rows * parts, width, [&](int64_t vector) {
    NormWeights own = weights;
    own.scale += vector % parts * width;
    if (own.bias) own.bias += vector % parts * width;
    norm_vector(x + vector * width, width, own, y + vector * width);
  });
}

void add_norm(float* x, const float* update, int64_t rows, int64_t width, NormWeights weights, float* y) {
  parallel_rows(rows, width, [&](int64_t row) {
    // The loop is vectorized only over local copies: a store might change what the closure refers to.
    float* sum = x + row * width;
    const float* from = update + row * width;
    for (int64_t at = 0, end = width; at < end; at++) sum[at] += from[at];
    norm_vector(sum, width, weights, y + row * width);
  });
}

void activate(const float* x, int64_t rows, int64_t width, Nonlinearity function, bool gated, float* y) {
  parallel_rows(rows, width, [=](int64_t row) {
    const float *in = x + row * width * (gated ? 2 : 1), *up = in + width;
    float* out = y + row * width;
    for (int64_t at = 0, end = width; at < end; at += kLanes) {
      // The arithmetic is a long chain, which keeps the processor from running ahead to a prompt's next cache miss.
      __builtin_prefetch(in + at + kFloatsAhead), __builtin_prefetch(up + at + kFloatsAhead);
      __builtin_prefetch(out + at + kFloatsAhead, 1);
      const int64_t left = end - at;
      const Floats activated = apply(function, load_first(in + at, left));
      store_first(out + at, gated ? activated * load_first(up + at, left) : activated, left);
    }
  });
}

void activate_backward(const float* x, const float* of_y, int64_t rows, int64_t width, Nonlinearity function,
                       bool gated, float* of_x) {
  parallel_rows(rows, width, [&](int64_t row) {
    const int64_t start = row * width * (gated ? 2 : 1);
    for (int64_t at = 0; at < width; at += kLanes) {
      const int64_t left = width - at;
      const Tangent tangent = tangent_of(function, load_first(x + start + at, left));
      Floats gradient = load_first(of_y + row * width + at, left);
      if (gated) {
        store_first(of_x + start + width + at, gradient * tangent.value, left);
        gradient *= load_first(x + start + width + at, left);
      }
      store_first(of_x + start + at, gradient * tangent.slope, left);
    }
  });
}

}  // namespace pallasite
