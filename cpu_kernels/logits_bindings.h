// The FFI handlers of the passes over logits. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "draw.h"
#include "logits.h"

namespace pallasite {
namespace {

template <class Result, Result (*OfRow)(const float*, int64_t)>
ffi::Error run_on_rows(Any logits, Out results) {
  const int64_t count = size(logits, 1);
  for (int64_t row = 0; row < size(logits, 0); row++)
    data<Result>(*results)[row] = OfRow(data<float>(logits) + row * count, count);
  return ffi::Error::Success();
}

ffi::Error run_draw(Any scores, Any key, Any positions, Any temperature, Any min_p, Any top_k, Any top_p, Out tokens) {
  const int64_t count = size(scores, 1);
  for (int64_t row = 0; row < size(scores, 0); row++) {
    const DrawSettings settings{{data<uint32_t>(key)[2 * row], data<uint32_t>(key)[2 * row + 1]},
                                data<int32_t>(positions)[row],
                                data<float>(temperature)[row],
                                data<float>(min_p)[row],
                                data<int32_t>(top_k)[row],
                                data<float>(top_p)[row]};
    data<int32_t>(*tokens)[row] = draw(data<float>(scores) + row * count, count, settings);
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_argmax, (run_on_rows<int32_t, argmax>), ffi::Ffi::Bind().Arg<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_all_finite, (run_on_rows<bool, all_finite>),
                              ffi::Ffi::Bind().Arg<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallasite_draw, run_draw,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>());
#pragma GCC visibility pop

}  // namespace pallasite
