// A feed's FFI handler, and its functions for the host. Only bindings.cc includes this file.
#pragma once

#include <cstring>

#include "bindings.h"
#include "feed.h"

namespace pallasite {
namespace {

// The feed's address is data, so that one compiled program serves every feed.
ffi::Error run_exchange(Any address, Any result, Out goes_on, Out next_input) {
  Feed* feed;
  std::memcpy(&feed, address.untyped_data(), sizeof(feed));
  *data<bool>(*goes_on) = feed->exchange(data<int32_t>(result), result.element_count(), data<int32_t>(*next_input));
  if (!*data<bool>(*goes_on)) feed->release();
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_exchange, run_exchange,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>());

extern "C" void* pallasite_new_feed(const int32_t* urgent, int64_t count) { return new Feed({urgent, urgent + count}); }
extern "C" void pallasite_release_feed(void* feed) { static_cast<Feed*>(feed)->release(); }

extern "C" bool pallasite_offer(void* feed, const int32_t* input, int64_t size) {
  return static_cast<Feed*>(feed)->offer(input, size);
}

extern "C" bool pallasite_withdraw_last(void* feed) { return static_cast<Feed*>(feed)->withdraw_last(); }

extern "C" double pallasite_take_result(void* feed, int32_t* result, int64_t milliseconds) {
  return static_cast<Feed*>(feed)->take_result(result, std::chrono::milliseconds(milliseconds));
}
#pragma GCC visibility pop

}  // namespace pallasite
