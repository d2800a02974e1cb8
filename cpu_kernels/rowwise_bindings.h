// The FFI handlers of norms and activations. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "rowwise.h"

namespace pallasite {
namespace {

ffi::Error run_norm(Any x, Any live, Any scale, Any bias, Out y, float eps, bool centered) {
  const int64_t width = x.dimensions().back();
  norm(data<float>(x), live_rows(live, x), scale.element_count() / width, width,
       {data<float>(scale), data<float>(bias), eps, centered}, data<float>(*y));
  return ffi::Error::Success();
}

// `sum` aliases x.
ffi::Error run_add_norm(Any x, Any update, Any live, Any scale, Any bias, Out sum, Out y, float eps, bool centered) {
  add_norm(data<float>(*sum), data<float>(update), live_rows(live, x), size(x, 1),
           {data<float>(scale), data<float>(bias), eps, centered}, data<float>(*y));
  return ffi::Error::Success();
}

ffi::Error run_activate(Any x, Any live, Out y, int32_t function) {
  activate(data<float>(x), live_rows(live, x), size(*y, 1), Nonlinearity(function), size(x, 1) != size(*y, 1),
           data<float>(*y));
  return ffi::Error::Success();
}

ffi::Error run_activate_backward(Any x, Any of_y, Out of_x, int32_t function) {
  activate_backward(data<float>(x), data<float>(of_y), size(x, 0), size(of_y, 1), Nonlinearity(function),
                    size(x, 1) != size(of_y, 1), data<float>(*of_x));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallasite_norm, run_norm,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Any>().Attr<float>("eps").Attr<bool>("centered"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_add_norm, run_add_norm,
                              ffi::Ffi::Bind()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Ret<Any>()
                                  .Ret<Any>()
                                  .Attr<float>("eps")
                                  .Attr<bool>("centered"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_activate, run_activate,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Attr<int32_t>("function"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_activate_backward, run_activate_backward,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Attr<int32_t>("function"));
#pragma GCC visibility pop

}  // namespace pallasite
