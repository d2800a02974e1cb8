// The functions that activate, on vectors.
#pragma once

#include "rowwise.h"
#include "vector_math.h"

namespace pallasite {

INLINE Floats apply(Nonlinearity function, Floats x) {
  switch (function) {
    case Nonlinearity::kSilu:
      return x * sigmoid(x);
    case Nonlinearity::kGelu:
      return x * normal_cdf(x);
    case Nonlinearity::kSigmoid:
      return sigmoid(x);
    default:
      return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x));  // (1 + tanh(u)) / 2 is sigmoid(2u)
  }
}

}  // namespace pallasite
