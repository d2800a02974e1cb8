// The FFI handlers of the products. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "matmul.h"

namespace pallasite {
namespace {

ffi::Error run_matmul(Any x, Any live, Any panels, Any bias, Out y, int32_t format) {
  const PackedMatrix weights{WeightFormat(format), size(*y, 1), size(x, 1), data<char>(panels), size(panels, 1)};
  matmul(data<float>(x), live_rows(live, x), weights, data<float>(bias), data<float>(*y));
  return ffi::Error::Success();
}

ffi::Error run_grouped_matmul(Any x, Any group_sizes, Any panels, Out y, int32_t format) {
  const int64_t experts = size(group_sizes, 0), outputs = size(*y, 1), inputs = size(x, 1);
  for (int64_t expert = 0, row = 0; expert < experts; expert++) {
    const char* own = data<char>(panels) + panels.size_bytes() / experts * expert;
    const int64_t rows = std::clamp<int64_t>(data<int32_t>(group_sizes)[expert], 0, size(x, 0) - row);
    const PackedMatrix weights{WeightFormat(format), outputs, inputs, own, size(panels, 2)};
    matmul(data<float>(x) + row * inputs, rows, weights, nullptr, data<float>(*y) + row * outputs);
    row += rows;
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallasite_matmul, run_matmul,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>().Attr<int32_t>("format"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_grouped_matmul, run_grouped_matmul,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>().Attr<int32_t>("format"));
#pragma GCC visibility pop

}  // namespace pallasite
