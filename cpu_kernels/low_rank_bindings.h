// The FFI handler of adapters' terms. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "low_rank.h"

namespace pallasite {
namespace {

// `sum` aliases y. The factors and the ranks are those of many matrices, of which `index` picks one.
ffi::Error run_add_low_rank(Any, Any x, Any live, Any row_slots, Any group_sizes, Any a, Any b, Any ranks, Any index,
                            Out sum, ffi::Span<const int32_t> part_ends) {
  const int64_t matrices = size(a, 0), matrix = std::clamp<int64_t>(*data<int32_t>(index), 0, matrices - 1);
  const auto start = [&](const Any& stack) {
    return static_cast<const char*>(stack.untyped_data()) + matrix * (stack.size_bytes() / matrices);
  };
  const LowRankFactors factors{a.element_type() == ffi::F16,
                               start(a),
                               start(b),
                               reinterpret_cast<const int32_t*>(start(ranks)),
                               part_ends.begin(),
                               size(a, 1),
                               size(a, 2),
                               size(a, 3),
                               size(a, 4),
                               size(a, 5),
                               size(b, 4)};
  add_low_rank(data<float>(x), live_rows(live, x), data<int32_t>(row_slots), data<int32_t>(group_sizes), factors,
               data<float>(*sum));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_add_low_rank, run_add_low_rank,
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
                                  .Attr<ffi::Span<const int32_t>>("part_ends"));
#pragma GCC visibility pop

}  // namespace pallasite
