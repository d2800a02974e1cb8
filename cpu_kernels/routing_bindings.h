// The FFI handlers of the experts' routing. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "routing.h"

namespace pallasite {
namespace {

// Padding gets zeros, since places serve as indices.
ffi::Error run_top_k(Any scores, Any live, Out largest, Out places) {
  const int64_t width = scores.dimensions().back(), k = places->dimensions().back();
  if (k > width) return ffi::Error::InvalidArgument("top_k cannot choose more scores than a row has");
  const int64_t all_rows = scores.element_count() / width, rows = all_rows / size(scores, 0) * live_rows(live, scores);
  top_k(data<float>(scores), rows, width, k, data<float>(*largest), data<int32_t>(*places));
  std::fill_n(data<float>(*largest) + rows * k, (all_rows - rows) * k, 0.f);
  std::fill_n(data<int32_t>(*places) + rows * k, (all_rows - rows) * k, 0);
  return ffi::Error::Success();
}

ffi::Error run_sort_choices(Any chosen, Any live, Out order, Out rows, Out group_sizes) {
  sort_choices(data<int32_t>(chosen), chosen.element_count(), live_rows(live, chosen) * size(chosen, 1),
               size(*group_sizes, 0), {data<int32_t>(*order), data<int32_t>(*rows), data<int32_t>(*group_sizes)});
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_top_k, run_top_k, ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_sort_choices, run_sort_choices,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>().Ret<Any>());
#pragma GCC visibility pop

}  // namespace pallasite
