// The FFI handlers of the passes over logits. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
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

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_argmax, (run_on_rows<int32_t, argmax>), ffi::Ffi::Bind().Arg<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_all_finite, (run_on_rows<bool, all_finite>),
                              ffi::Ffi::Bind().Arg<Any>().Ret<Any>());
#pragma GCC visibility pop

}  // namespace pallasite
