// The FFI handlers of the products. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "matmul.h"
#include "read_ahead.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(pallasite::NumberType);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(pallasite::Scheme, StructMember<int32_t>("zeros_at"),
                                      StructMember<int32_t>("block_scales_at"), StructMember<int32_t>("block_zeros_at"),
                                      StructMember<int32_t>("codes_at"), StructMember<int32_t>("code_bits"),
                                      StructMember<int32_t>("center"), StructMember<int32_t>("group_size"),
                                      StructMember<int32_t>("block_size"),
                                      StructMember<pallasite::NumberType>("scale_type"),
                                      StructMember<pallasite::NumberType>("zero_type"),
                                      StructMember<pallasite::NumberType>("block_type"),
                                      StructMember<bool>("zeros_are_minimums"), StructMember<float>("step"));

namespace pallasite {
namespace {

using Levels = ffi::Span<const float>;

ffi::Error run_matmul(Any x, Any live, Any panels, Any bias, Out y, int32_t format, Scheme scheme, Levels levels,
                      bool may_round_inputs) {
  const int64_t outputs = size(*y, 1), inputs = size(x, 1), panel_bytes = size(panels, 1);
  const char* start = data<char>(panels);
  const PackedMatrix weights{WeightFormat(format), outputs, inputs,         start,
                             panel_bytes,          scheme,  levels.begin(), may_round_inputs};
  matmul(data<float>(x), live_rows(live, x), weights, data<float>(bias), data<float>(*y));
  matrix_was_read(start, panels.size_bytes());
  return ffi::Error::Success();
}

ffi::Error run_grouped_matmul(Any x, Any group_sizes, Any panels, Out y, int32_t format, Scheme scheme, Levels levels,
                              bool may_round_inputs) {
  const int64_t experts = size(group_sizes, 0), outputs = size(*y, 1), inputs = size(x, 1);
  for (int64_t expert = 0, row = 0; expert < experts; expert++) {
    const char* own = data<char>(panels) + panels.size_bytes() / experts * expert;
    const int64_t rows = std::clamp<int64_t>(data<int32_t>(group_sizes)[expert], 0, size(x, 0) - row);
    const PackedMatrix weights{WeightFormat(format), outputs, inputs,         own,
                               size(panels, 2),      scheme,  levels.begin(), may_round_inputs};
    matmul(data<float>(x) + row * inputs, rows, weights, nullptr, data<float>(*y) + row * outputs);
    row += rows;
  }
  return ffi::Error::Success();
}

template <class Binding>
auto with_format(Binding binding) {
  return std::move(binding)
      .template Attr<int32_t>("format")
      .template Attr<Scheme>("scheme")
      .template Attr<Levels>("levels")
      .template Attr<bool>("may_round_inputs");
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_matmul, run_matmul,
                              with_format(ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_grouped_matmul, run_grouped_matmul,
                              with_format(ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>()));
#pragma GCC visibility pop

}  // namespace pallasite
