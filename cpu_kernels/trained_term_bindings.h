// The FFI handlers of an adapter's term in training. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "trained_term.h"

namespace pallasite {
namespace {

View view_of(const Any& matrix) { return {data<float>(matrix), size(matrix, 1)}; }

TrainedTerm trained_term(const Any& x, const Any& a, const Any& b, float scale) {
  return {size(x, 0), size(x, 1), size(a, 0), size(b, 0), view_of(x), view_of(a), view_of(b), scale};
}

// `y` aliases the first argument.
ffi::Error run_add_trained_term(Any, Any x, Any a, Any b, Out y, Out narrow, float scale, int32_t start) {
  add_trained_term(trained_term(x, a, b, scale), view_of(*narrow), view_of(*y).from(0, start));
  return ffi::Error::Success();
}

// `of_x` aliases the first argument.
ffi::Error run_trained_term_backward(Any, Any x, Any a, Any b, Any narrow, Any of_y, Out of_x, Out of_a, Out of_b,
                                     float scale, int32_t start) {
  trained_term_backward(trained_term(x, a, b, scale), view_of(narrow), view_of(of_y).from(0, start),
                        {view_of(*of_x), view_of(*of_a), view_of(*of_b)});
  return ffi::Error::Success();
}

auto term_arguments() { return ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>(); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_add_trained_term, run_add_trained_term,
                              term_arguments().Ret<Any>().Ret<Any>().Attr<float>("scale").Attr<int32_t>("start"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallasite_trained_term_backward, run_trained_term_backward,
    term_arguments().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>().Ret<Any>().Attr<float>("scale").Attr<int32_t>(
        "start"));
#pragma GCC visibility pop

}  // namespace pallasite
