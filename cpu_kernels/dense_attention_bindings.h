// The FFI handlers of attention for training. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "dense_attention.h"

namespace pallasite {
namespace {

DenseAttention dense_inputs(const Any& queries, const Any& keys, const Any& values, const Any& first_visible) {
  return {size(queries, 0),     size(queries, 1),  size(keys, 1),       size(queries, 2),
          data<float>(queries), data<float>(keys), data<float>(values), data<int32_t>(first_visible)};
}

ffi::Error run_dense_attention(Any queries, Any keys, Any values, Any first_visible, Out attended) {
  dense_attention(dense_inputs(queries, keys, values, first_visible), data<float>(*attended));
  return ffi::Error::Success();
}

ffi::Error run_dense_attention_backward(Any queries, Any keys, Any values, Any first_visible, Any gradient,
                                        Out of_queries, Out of_keys, Out of_values) {
  dense_attention_backward(dense_inputs(queries, keys, values, first_visible), data<float>(gradient),
                           {data<float>(*of_queries), data<float>(*of_keys), data<float>(*of_values)});
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_dense_attention, run_dense_attention,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallasite_dense_attention_backward, run_dense_attention_backward,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>().Ret<Any>());
#pragma GCC visibility pop

}  // namespace pallasite
