// The FFI handlers of attention. Only bindings.cc includes this file.
#pragma once

#include "attention.h"
#include "bindings.h"

namespace pallasite {
namespace {

// The results after `out` are the pool's arrays, which alias the last arguments.
ffi::Error run_attention(Any qkv, Any cos, Any sin, Any slopes, Any sinks, Any positions, Any token_pages,
                         Any query_starts, Any table, ffi::RemainingArgs, Out out, ffi::RemainingRets pool,
                         int32_t format, int32_t kv_heads, int32_t head_size, int32_t value_width, float scale,
                         int32_t scale_heads, int32_t window, float soft_cap) {
  const auto part = [&](size_t index) { return *pool.get<Any>(index).value(); };
  const auto scales = [&](size_t index) { return index < pool.size() ? data<float>(part(index)) : nullptr; };
  const Any keys = part(0), values = part(1);
  const Attention attention{size(*out, 1) / head_size,
                            kv_heads,
                            head_size,
                            scale,
                            window,
                            soft_cap,
                            data<float>(slopes),
                            data<float>(sinks),
                            size(table, 0),
                            size(table, 1),
                            data<int32_t>(positions),
                            data<int32_t>(token_pages),
                            data<int32_t>(query_starts),
                            data<int32_t>(table),
                            size(qkv, 1) / head_size,
                            int64_t(cos.element_count()) / size(qkv, 0),
                            data<float>(qkv),
                            data<float>(cos),
                            data<float>(sin),
                            data<float>(*out),
                            CacheType(format),
                            value_width,
                            keys.untyped_data(),
                            values.untyped_data(),
                            scales(2),
                            scales(3),
                            scale_heads};
  if (attention.value_width > kMaxHeadSize)
    return ffi::Error::InvalidArgument("the CPU kernels take head sizes up to 512");
  if (attention.fused_heads > attention.heads) write_cache(attention);
  attend(attention);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_attention, run_attention,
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
                                  .RemainingArgs()
                                  .Ret<Any>()
                                  .RemainingRets()
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("kv_heads")
                                  .Attr<int32_t>("head_size")
                                  .Attr<int32_t>("value_width")
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("scale_heads")
                                  .Attr<int32_t>("window")
                                  .Attr<float>("soft_cap"));
#pragma GCC visibility pop

}  // namespace pallasite
