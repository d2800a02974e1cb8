// The FFI handler of the convolution, and what those of the recurrences share. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "recurrence.h"

namespace pallasite {
namespace {

StateBatch state_batch(const Any& query_starts, const Any& start_slots, const Any& token_slots) {
  const int32_t* starts = data<int32_t>(query_starts);
  int64_t live = 0;
  while (live < size(start_slots, 0) && starts[live] < starts[live + 1]) live++;
  return {live, starts, data<int32_t>(start_slots), data<int32_t>(token_slots)};
}

// `slots` aliases the last argument.
ffi::Error run_convolve(Any x, Any weights, Any bias, Any query_starts, Any start_slots, Any token_slots, Any, Out y,
                        Out slots, bool silu) {
  const Convolution convolution{size(*slots, 2),      size(*slots, 1) + 1, data<float>(x), size(x, 1),
                                data<float>(weights), data<float>(bias),   silu,           data<float>(*slots),
                                data<float>(*y)};
  convolve(convolution, state_batch(query_starts, start_slots, token_slots));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_convolve, run_convolve,
                              ffi::Ffi::Bind()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Ret<Any>()
                                  .Ret<Any>()
                                  .Attr<bool>("silu"));
#pragma GCC visibility pop

}  // namespace pallasite
