// The FFI handler that makes a pool's arrays. Only bindings.cc includes this file.
#pragma once

#include <sys/mman.h>

#include "bindings.h"
#include "simd.h"

namespace pallasite {
namespace {

constexpr int64_t kHugePage = 2 << 20;

// A first write to a small page takes microseconds, and a batch's step may begin tens of thousands of them.
// The start of the array keeps small pages, so that a pool that is barely used takes barely any memory.
void ask_for_huge_pages([[maybe_unused]] const Any& array) {
#if defined(MADV_HUGEPAGE)
  const int64_t start = intptr_t(array.untyped_data());
  const int64_t from = round_up(start + kHugePage, kHugePage),
                to = (start + array.size_bytes()) / kHugePage * kHugePage;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_HUGEPAGE);  // a refusal costs only time
#endif
}

// Leaves the memory untouched, so that a pool costs neither time nor memory until its pages are used.
ffi::Error run_allocate(Out array, bool fills_in_order) {
  if (fills_in_order) ask_for_huge_pages(*array);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_allocate, run_allocate,
                              ffi::Ffi::Bind().Ret<Any>().Attr<bool>("fills_in_order"));
#pragma GCC visibility pop

}  // namespace pallasite
