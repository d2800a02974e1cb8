// The FFI handler of latent attention. Only bindings.cc includes this file.
#pragma once

#include "bindings.h"
#include "latent.h"

namespace pallasite {
namespace {

// The results after `out` alias the last arguments: the pool's arrays and then, if `Shifted`, the shifts.
template <bool Shifted>
ffi::Error run_latent_attention(Any queries, Any latents, Any rotary_keys, Any up, Any cos, Any sin, Any positions,
                                Any token_pages, Any query_starts, Any table, ffi::RemainingArgs, Out out,
                                ffi::RemainingRets pool, int32_t heads, float scale, bool interleaved,
                                int32_t weight_type, int32_t format, bool may_round) {
  const auto part = [&](size_t index) { return *pool.get<Any>(index).value(); };
  const auto cached = [&](size_t index, const Any& new_rows) {
    float* scales = pool.size() > 2 + Shifted ? data<float>(part(index + 2)) : nullptr;
    return CachedRows{size(new_rows, 1), size(part(index), 3), part(index).untyped_data(), scales};
  };
  LatentAttention a;
  a.heads = heads;
  a.key_size = size(queries, 1) / heads - size(rotary_keys, 1);
  a.value_size = size(*out, 1) / heads;
  a.scale = scale;
  a.interleaved = interleaved;
  a.sequences = size(table, 0);
  a.max_pages = size(table, 1);
  a.positions = data<int32_t>(positions);
  a.token_pages = data<int32_t>(token_pages);
  a.query_starts = data<int32_t>(query_starts);
  a.page_table = data<int32_t>(table);
  a.queries = data<float>(queries);
  a.new_latents = data<float>(latents);
  a.new_rotary_keys = data<float>(rotary_keys);
  a.cos = data<float>(cos);
  a.sin = data<float>(sin);
  a.out = data<float>(*out);
  a.shifts = Shifted ? data<float>(part(pool.size() - 1)) : nullptr;
  a.tokens = size(queries, 0);
  a.weight_type = FloatType(weight_type);
  a.up = up.untyped_data();
  a.format = CacheType(format);
  a.may_round = may_round;
  a.rotary_keys = cached(0, rotary_keys);
  a.latents = cached(1, latents);
  latent_attention(a);
  return ffi::Error::Success();
}

auto latent_attention_signature() {
  return ffi::Ffi::Bind()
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
      .RemainingArgs()
      .Ret<Any>()
      .RemainingRets()
      .Attr<int32_t>("heads")
      .Attr<float>("scale")
      .Attr<bool>("interleaved")
      .Attr<int32_t>("weight_type")
      .Attr<int32_t>("format")
      .Attr<bool>("may_round");
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_latent_attention, run_latent_attention<false>, latent_attention_signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallasite_shifted_latent_attention, run_latent_attention<true>,
                              latent_attention_signature());
#pragma GCC visibility pop

}  // namespace pallasite
