// What the XLA FFI handlers share. An array with no elements stands for an argument that is absent.
#pragma once

#include <algorithm>

#include "xla/ffi/api/ffi.h"

namespace pallasite {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

template <class T>
T* data(const Any& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

inline int64_t size(const Any& buffer, int axis) { return buffer.dimensions()[axis]; }

inline int64_t live_rows(const Any& count, const Any& x) {
  return std::clamp<int64_t>(*data<int32_t>(count), 0, size(x, 0));
}

}  // namespace pallasite
