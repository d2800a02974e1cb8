// The FFI handlers of the products. Only bindings.cc includes this file.
#pragma once

#include <cstring>
#include <vector>

#include "bindings.h"
#include "matmul.h"
#include "read_ahead.h"

namespace pallasite {
namespace {

using Levels = ffi::Span<const float>;
using Words = ffi::Span<const int32_t>;

// XLA looks up every attribute by its name in every call, so a Scheme comes as one.
Scheme scheme_of(Words words) {
  Scheme scheme;
  std::memcpy(&scheme, words.begin(), sizeof scheme);
  return scheme;
}

ffi::Error run_matmul(Any x, Any live, Any panels, Any bias, Out y, int32_t format, Words scheme, Levels levels,
                      bool may_round_inputs, int32_t activation, bool gated) {
  Results results{data<float>(*y), data<float>(bias), {}, gated};
  if (activation >= 0) results.activation = Nonlinearity(activation);
  const int64_t outputs = size(*y, 1) * results.halves(), inputs = size(x, 1), panel_bytes = size(panels, 1);
  const char* start = data<char>(panels);
  const PackedMatrix weights{WeightFormat(format), outputs,           inputs,         start,
                             panel_bytes,          scheme_of(scheme), levels.begin(), may_round_inputs};
  const int64_t rows = live_rows(live, x);
  matmul(data<float>(x), rows, weights, results);
  matrix_was_read(start, weights.panel(size(panels, 0)) - start, parts_read_together(rows, weights, results));
  return ffi::Error::Success();
}

ffi::Error run_grouped_matmul(Any x, Any group_sizes, Any panels, Out y, int32_t format, Words scheme, Levels levels,
                              bool may_round_inputs) {
  const int64_t experts = size(group_sizes, 0), outputs = size(*y, 1), inputs = size(x, 1);
  static thread_local std::vector<ExpertProduct> products;
  products.clear();
  for (int64_t expert = 0, row = 0; expert < experts; expert++) {
    const int64_t rows = std::clamp<int64_t>(data<int32_t>(group_sizes)[expert], 0, size(x, 0) - row);
    if (rows == 0) continue;
    const char* own = data<char>(panels) + panels.size_bytes() / experts * expert;
    const PackedMatrix weights{WeightFormat(format), outputs,           inputs,         own,
                               size(panels, 2),      scheme_of(scheme), levels.begin(), may_round_inputs};
    products.push_back({data<float>(x) + row * inputs, rows, weights, data<float>(*y) + row * outputs});
    row += rows;
  }
  matmul_each(products.data(), products.data() + products.size());
  // Which experts come next time is unknown, but the matrix that follows them should not be fetched before them.
  matrix_was_read(data<char>(panels), 0, 1);
  return ffi::Error::Success();
}

template <class Binding>
auto with_format(Binding binding) {
  return std::move(binding)
      .template Attr<int32_t>("format")
      .template Attr<Words>("scheme")
      .template Attr<Levels>("levels")
      .template Attr<bool>("may_round_inputs");
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_matmul, run_matmul,
                              with_format(ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>())
                                  .Attr<int32_t>("activation")
                                  .Attr<bool>("gated"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_grouped_matmul, run_grouped_matmul,
                              with_format(ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>()));
#pragma GCC visibility pop

}  // namespace pallasite
