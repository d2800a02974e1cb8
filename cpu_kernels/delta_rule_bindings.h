// The FFI handler of the gated delta rule. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "delta_rule.h"
#include "recurrence_bindings.h"

namespace pallasite {
namespace {

// `slots` aliases the last argument.
ffi::Error run_delta_rule(Any qkv, Any qkvz, Any gates, Any log_rates, Any step_bias, Any norm_scale, Any query_starts,
                          Any start_slots, Any token_slots, Any, Out y, Out slots, int32_t key_heads, float eps) {
  const DeltaRule rule{key_heads,
                       size(*slots, 1),
                       size(*slots, 2),
                       size(*slots, 3),
                       data<float>(qkv),
                       data<float>(qkvz),
                       data<float>(gates),
                       data<float>(log_rates),
                       data<float>(step_bias),
                       data<float>(norm_scale),
                       eps,
                       data<float>(*slots),
                       data<float>(*y)};
  delta_rule(rule, state_batch(query_starts, start_slots, token_slots));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_delta_rule, run_delta_rule,
                              ffi::Ffi::Bind()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Ret<Any>()
                                  .Ret<Any>()
                                  .Attr<int32_t>("key_heads")
                                  .Attr<float>("eps"));
#pragma GCC visibility pop

}  // namespace pallasite
