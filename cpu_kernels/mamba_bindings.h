// The FFI handler of Mamba-2's recurrence. Only bindings.cc includes this file.
#pragma once

#include "mamba.h"
#include "recurrence_bindings.h"

namespace pallasite {
namespace {

// `slots` aliases the last argument.
ffi::Error run_mamba(Any convolved, Any projected, Any log_rates, Any step_bias, Any skip, Any query_starts,
                     Any start_slots, Any token_slots, Any, Out y, Out slots, int32_t groups, float least_step,
                     float most_step) {
  Mamba m;
  m.heads = size(*slots, 1);
  m.state_size = size(*slots, 2);
  m.head_size = size(*slots, 3);
  m.groups = groups;
  m.least_step = least_step;
  m.most_step = most_step;
  m.convolved = data<float>(convolved);
  m.projected = data<float>(projected);
  m.log_rates = data<float>(log_rates);
  m.step_bias = data<float>(step_bias);
  m.skip = data<float>(skip);
  m.slots = data<float>(*slots);
  m.y = data<float>(*y);
  mamba(m, state_batch(query_starts, start_slots, token_slots));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_mamba, run_mamba,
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
                                  .Ret<Any>()
                                  .Ret<Any>()
                                  .Attr<int32_t>("groups")
                                  .Attr<float>("least_step")
                                  .Attr<float>("most_step"));
#pragma GCC visibility pop

}  // namespace pallasite
