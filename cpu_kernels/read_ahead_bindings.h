// The product's handler, followed by a note of the matrix that it read. Only bindings.cc includes this file.
#pragma once

#include "matmul_bindings.h"
#include "read_ahead.h"

#pragma GCC visibility push(default)
extern "C" XLA_FFI_Error* pallasite_matmul_and_read_ahead(XLA_FFI_CallFrame* frame) {
  constexpr int64_t kPanelsArgument = 2;
  XLA_FFI_Error* error = pallasite::pallasite_matmul(frame);
  if (!error && frame->args.size > kPanelsArgument) {  // XLA's first call only asks for the handler's version
    const pallasite::Any panels(static_cast<XLA_FFI_Buffer*>(frame->args.args[kPanelsArgument]));
    pallasite::matrix_was_read(panels.untyped_data(), panels.size_bytes());
  }
  return error;
}
#pragma GCC visibility pop
