// Prints a digest of what the products, attention and the draw give for seeded inputs. See scripts/check-arm.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "attention.h"
#include "bfloat16_matrix.h"
#include "draw.h"
#include "matmul.h"
#include "simd.h"
#include "threads.h"

using namespace pallasite;

namespace {

std::mt19937 random_bits(0);

std::vector<float> random_floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = int(random_bits() % 4001 - 2000) / 1024.f;
  return values;
}

void print_digest(const char* kernel, int format, int rows, const std::vector<float>& values) {
  uint64_t digest = 0;
  for (float value : values) {
    if (!std::isfinite(value)) std::fprintf(stderr, "%s %d is not finite\n", kernel, format), std::exit(1);
    digest = digest * 1099511628211 + read<uint32_t>(&value);
  }
  std::printf("%s, format %d, %d rows: %016llx\n", kernel, format, rows, (unsigned long long)digest);
}

enum class Scaling { kZeroPoints, kBlocks, kBlocksWithMinimums };  // AWQ's, and the two of GGUF's K types

Scheme scheme_of(int codes_at, int code_bits, int group_size, Scaling scaling) {
  Scheme scheme{};
  scheme.zeros_at = 512, scheme.block_scales_at = 768, scheme.block_zeros_at = 896, scheme.codes_at = codes_at;
  scheme.code_bits = code_bits;
  scheme.center = code_bits < 8 ? 1 << (code_bits - 1) : 0;
  scheme.group_size = group_size;
  scheme.step = 1;
  if (scaling == Scaling::kZeroPoints) {
    scheme.block_size = 1 << 30;
    scheme.scale_type = NumberType::kFloat16, scheme.zero_type = NumberType::kUint8;
    return scheme;
  }
  scheme.block_size = 256, scheme.block_type = NumberType::kFloat16;
  scheme.zeros_are_minimums = scaling == Scaling::kBlocksWithMinimums;
  scheme.scale_type = scheme.zeros_are_minimums ? NumberType::kUint8 : NumberType::kInt8;
  scheme.zero_type = scheme.zeros_are_minimums ? NumberType::kUint8 : NumberType::kNone;
  return scheme;
}

void check_product(WeightFormat format, int code_bits, int group_size, Scaling scaling = Scaling::kZeroPoints) {
  constexpr int kInputs = 288, kOutputs = 45, kPanelBytes = 16384;
  // Without their two highest exponent bits, bytes are finite in every float type. Integer codes may be any.
  constexpr int kCodesAt = 1024;
  const bool has_float_codes =
      format <= WeightFormat::kFloat16 || format == WeightFormat::kFp8 || format == WeightFormat::kScaledFp8;
  std::vector<char> panels(divide_up(kOutputs, kPanel) * kPanelBytes);
  for (size_t at = 0; at < panels.size(); at++)
    panels[at] = at % kPanelBytes >= kCodesAt && !has_float_codes ? random_bits() : (random_bits() & 0x8f) | 0x30;
  if (format == WeightFormat::kBfloat16) {
    const std::vector<char> plain = panels;
    pack_bfloat16(reinterpret_cast<const Bfloat16*>(plain.data()), kOutputs, kInputs, false, panels.data());
  }
  const Scheme scheme = scheme_of(kCodesAt, code_bits, group_size, scaling);
  float levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  if (format == WeightFormat::kScaledIntegerLevels) {
    for (float& level : levels) level = int(level) >> (8 - code_bits);  // so that it fits in those bits
  }
  const PackedMatrix weights{format, kOutputs, kInputs, panels.data(), kPanelBytes, scheme, levels, false};
  for (int rows : {1, 3, 29}) {
    const std::vector<float> x = random_floats(rows * kInputs), bias = random_floats(kOutputs);
    std::vector<float> y(rows * kOutputs);
    matmul(x.data(), rows, weights, {y.data(), bias.data()});
    print_digest("product", int(format), rows, y);
  }
}

void check_attention(CacheType format) {
  constexpr int kHeads = 4, kKvHeads = 2, kHeadSize = 24, kPages = 10, kFused = kHeads + 2 * kKvHeads;
  std::vector<float> keys(kPages * kKvHeads * kHeadSize * kPageSize), values(keys), key_scales(keys),
      value_scales(keys);
  const int32_t table[kPages] = {3, 1, 4, 0, 5, 9, 2, 6, 8, 7};
  int position = 0;
  for (int tokens : {300, 1}) {
    std::vector<int32_t> positions, pages;
    for (int token = 0; token < tokens; token++, position++)
      positions.push_back(position), pages.push_back(table[position / kPageSize]);
    const int32_t starts[] = {0, tokens};
    const std::vector<float> qkv = random_floats(tokens * kFused * kHeadSize);
    std::vector<float> out(tokens * kHeads * kHeadSize);
    Attention a{};
    a.heads = kHeads, a.kv_heads = a.scale_heads = kKvHeads, a.fused_heads = kFused;
    a.head_size = a.value_width = kHeadSize, a.scale = 0.2f;
    a.sequences = 1, a.max_pages = kPages, a.page_table = table;
    a.positions = positions.data(), a.token_pages = pages.data(), a.query_starts = starts;
    a.qkv = qkv.data(), a.out = out.data();
    a.format = format, a.keys = keys.data(), a.values = values.data();
    a.key_scales = key_scales.data(), a.value_scales = value_scales.data();
    write_cache(a);
    attend(a);
    print_digest("attention", int(format), tokens, out);
  }
}

void check_draw(int32_t top_k, float top_p) {
  constexpr int kRows = 200, kVocab = 1001;
  std::vector<float> tokens;
  for (int32_t row = 0; row < kRows; row++)
    tokens.push_back(draw(random_floats(kVocab).data(), kVocab, {{1, 2}, row, 0.7f, 0.f, top_k, top_p}));
  print_digest("draw", 0, kRows, tokens);
}

}  // namespace

int main() {
  set_thread_count(2);
  for (int format = 0; format <= int(WeightFormat::kScaledFloatLevels); format++)
    check_product(WeightFormat(format), 8, 32);
  for (int bits : {5, 6}) check_product(WeightFormat::kScaledIntegerLevels, bits, 16);
  check_product(WeightFormat::kScaledFloatLevels, 4, 64);
  for (int bits = 2; bits <= 6; bits++) {
    for (int group_size : {16, 32}) {
      for (Scaling scaling : {Scaling::kZeroPoints, Scaling::kBlocks, Scaling::kBlocksWithMinimums})
        check_product(WeightFormat::kScaledIntegers, bits, group_size, scaling);
    }
  }
  for (CacheType format : {CacheType::kFloat32, CacheType::kFloat16, CacheType::kInt8, CacheType::kFp8})
    check_attention(format);
  check_draw(0, 1.f);
  check_draw(50, 0.6f);
}
