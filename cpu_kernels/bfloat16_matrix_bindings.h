// Packing bfloat16 matrices, for the host, and the FFI handler that reads their rows. Only bindings.cc includes this.
#pragma once

#include "bfloat16_matrix.h"
#include "bindings.h"

namespace pallasite {
namespace {

ffi::Error run_bfloat16_rows(Any packed, Any ids, Out rows, int64_t outputs) {
  read_bfloat16_rows(data<char>(packed), outputs, size(*rows, 1), data<int32_t>(ids), size(ids, 0),
                     data<Bfloat16>(*rows));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_bfloat16_rows, run_bfloat16_rows,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>().Attr<int64_t>("outputs"));

extern "C" bool pallasite_shrinks_bfloat16(bool may_round) { return shrinks_bfloat16(may_round); }

extern "C" void pallasite_pack_bfloat16(const Bfloat16* weights, int64_t outputs, int64_t inputs, bool may_round,
                                        char* packed) {
  pack_bfloat16(weights, outputs, inputs, may_round, packed);
}

extern "C" void pallasite_read_bfloat16_rows(const char* packed, int64_t outputs, int64_t inputs, const int32_t* ids,
                                             int64_t count, Bfloat16* rows) {
  read_bfloat16_rows(packed, outputs, inputs, ids, count, rows);
}
#pragma GCC visibility pop

}  // namespace pallasite
